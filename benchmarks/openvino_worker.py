"""Decode with OpenVINO GenAI, for `peers.py`. See `workers.py`.

The one argument is a JSON object with the converted `model`, the `threads`, the `precision` of the
arithmetic, and any converted `draft_model`. `prompt_lookup` drafts from the text instead.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai
from workers import serve


def start() -> Any:
    settings = json.loads(sys.argv[1])
    properties = {
        "INFERENCE_NUM_THREADS": settings["threads"],
        "INFERENCE_PRECISION_HINT": settings["precision"],
    }
    # No engine in the comparison may reuse the start of an earlier prompt.
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    # A `SchedulerConfig` cuts a prompt into small chunks by default, unlike the usual pipeline.
    scheduler.max_num_batched_tokens = 1_000_000

    drafting = {}
    if settings.get("draft_model"):
        draft_model = openvino_genai.draft_model(settings["draft_model"], "CPU", **properties)
        drafting = {"draft_model": draft_model}
    elif settings.get("prompt_lookup"):
        drafting = {"prompt_lookup": True}
    pipeline = openvino_genai.LLMPipeline(
        settings["model"], "CPU", scheduler_config=scheduler, **properties, **drafting
    )

    def generate(prompt: list[int], **options: Any) -> dict[str, Any]:
        """Decode greedily. `options` are fields of OpenVINO's `GenerationConfig`."""
        started = time.perf_counter()
        ids = openvino.Tensor(np.array([prompt], np.int64))
        (tokens,) = pipeline.generate(ids, do_sample=False, **options).tokens
        return {"tokens": len(tokens), "seconds": time.perf_counter() - started}

    return generate


if __name__ == "__main__":
    serve(start)
