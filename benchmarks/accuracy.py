"""Measure task accuracy against tau under each acceptance rule (docs/reference/performance.md)."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

import eagle
from eagle.evaluation import difference, score
from eagle.evaluation.report.display import bounded

QUESTIONS = 160
FORMS = {"What is {} + {}?": int.__add__, "What is {} times {}?": int.__mul__}
CHAIN: dict[str, Any] = {"tree": "chain", "levels": 4}
TREE: dict[str, Any] = {"tree_choices": [[0], [1], [0, 0], [0, 1], [0, 0, 0]]}


def main() -> None:
    generator, questions = random.Random(0), []
    for _ in range(QUESTIONS):
        form, numbers = generator.choice(list(FORMS)), [generator.randint(2, 12) for _ in range(2)]
        questions.append({"turns": [form.format(*numbers)], "reference": FORMS[form](*numbers)})
    model = eagle.load(max_new_tokens=48, temperature=1)
    with tempfile.TemporaryDirectory() as name:
        asked = Path(name) / "questions.jsonl"
        asked.write_text("".join(json.dumps(each) + "\n" for each in questions))

        def run(label: str, **options: Any) -> Path:
            file = Path(name) / f"{label}.jsonl"
            model.evaluate(question_file=asked, answer_file=file, batch_size=32, **options)
            return file

        files = {"`exact`": run("exact", **CHAIN)}
        for threshold in (0.3, 0.09, 0.01):
            own = {"posterior_threshold": threshold, "posterior_alpha": threshold**0.5}
            files[f"`typical`, {threshold}"] = run(str(threshold), accept="typical", **own, **CHAIN)
        print("| Rule | tau | Accuracy | Its difference from `exact` |\n|---|---|---|---|")
        for label, file in files.items():
            found = score(file, files["`exact`"])
            keys = "tau", "accuracy", "accuracy_difference"
            cells = [bounded(found[key], found["intervals"][key]) for key in keys]
            print(f"| {label} | {' | '.join(cells)} |")
        print()
        for shape, tree in {"that chain": CHAIN, "a static tree of five nodes": TREE}.items():
            rules = (run(f"{rule} {shape}", accept=rule, **tree) for rule in ("block", "rejection"))
            gain = difference(*rules)
            more = bounded(gain["tau_difference"], gain["intervals"]["tau_difference"])
            print(f"On {shape}, the tau of `block` less that of `rejection` is {more}.")


if __name__ == "__main__":
    main()
