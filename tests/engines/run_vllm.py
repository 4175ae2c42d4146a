"""vLLM's own Python runs this. It reads job.json, and writes result.json."""

import json
import os
from pathlib import Path

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    job = json.loads(Path("job.json").read_text())
    engine = LLM(
        job["target"],
        speculative_config=job["drafter"],
        dtype="float32",
        max_model_len=1024,
        enforce_eager=True,
        enable_prefix_caching=False,
        disable_log_stats=False,
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in job["prompts"]]
    answers = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=job["tokens"]))
    rounds = sum(m.value for m in engine.get_metrics() if m.name == "vllm:spec_decode_num_drafts")
    tokens = [list(answer.outputs[0].token_ids) for answer in answers]
    Path("result.json").write_text(json.dumps({"tokens": tokens, "rounds": rounds}))
