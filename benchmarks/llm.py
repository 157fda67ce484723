"""Measures a language model on this machine's CPU: pumice beside transformers and llama.cpp.

    python benchmarks/llm.py [--quant w8a8 w4a8] [--gguf FILE... [--llama-python PYTHON]]

Every run is a process of its own, with the same number of threads. The engines take turns, so
that a change in the machine's load meets them all. `emulator` times the emulated NPU, which says
nothing of a board's speed. benchmarks/make_gguf.py writes a GGUF file for timing. Q8_0 is the
peer of w8a8, and Q4_0 that of w4a8.

llama.cpp runs through llama-cpp-python, in this environment or in that of `--llama-python`. A build
without vector instructions is several times slower than the one that users have, and is refused.
"""

import argparse
import inspect
import json
import os
import platform
import random
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict

PREFILL = 512
DECODE = 64
BASELINE = "transformers fp32"
LLAMA_CPP = "llama.cpp"
VECTOR_SETS = {"AVX2", "AVX512", "DOTPROD"}


class Pumice:
    def __init__(self, model, threads, device, quant):
        from pumice import llm
        from pumice.host import threads as pool

        pool.set_count(threads)
        self.model = llm.load(model, quant, device)
        self.facts = {"weights_mb": self.model.weight_bytes / 1e6}

    def generate(self, ids):
        """Yields after each token. It has no drafts, as the other engines have none."""
        yield from self.model.generate(ids, temperature=0, ignore_eos=True, draft=None)


class Transformers:
    def __init__(self, model, threads):
        import torch
        import transformers

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.facts = {}

    def generate(self, ids):
        import torch

        # transformers is renaming this argument.
        parameters = inspect.signature(self.model.forward).parameters
        key = "cache" if "cache" in parameters else "past_key_values"
        tokens, cache = torch.tensor([ids]), None
        while True:
            output = self.model(tokens, use_cache=True, logits_to_keep=1, **{key: cache})
            tokens, cache = output.logits.argmax(-1), output[key]
            yield tokens


class LlamaCpp:
    """Calls the C library as llama-bench does, so that no sampler or tokenizer is timed."""

    def __init__(self, gguf, threads):
        import llama_cpp as api

        self.api, self.facts = api, {}
        self.silence = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self.silence, None)
        api.llama_backend_init()
        self.model = api.llama_model_load_from_file(gguf.encode(), api.llama_model_default_params())
        if not self.model:
            sys.exit(f"llama.cpp can't load {gguf}")
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = 2 * PREFILL, threads, threads
        self.context = api.llama_init_from_model(self.model, settings)

    def generate(self, ids):
        api = self.api
        api.llama_memory_clear(api.llama_get_memory(self.context), True)
        while True:
            tokens = (api.llama_token * len(ids))(*ids)
            if api.llama_decode(self.context, api.llama_batch_get_one(tokens, len(ids))):
                sys.exit("llama.cpp failed to decode")
            api.llama_synchronize(self.context)
            ids = ids[-1:]
            yield


def peer_instruction_sets(python):
    """What llama.cpp's CPU code was built to use. Exits if that includes no vector instructions."""
    script = "import llama_cpp as l; l.llama_backend_init(); print(l.llama_print_system_info())"
    found = subprocess.run([python, "-c", script], capture_output=True, text=True)
    if found.returncode:
        sys.exit(f"{python} can't import llama_cpp: install llama-cpp-python there")
    names = re.findall(r"(\w+) = 1", found.stdout)
    if not VECTOR_SETS.intersection(names):
        sys.exit(
            f"This llama.cpp has {', '.join(names) or 'no instruction sets'}, but none of "
            f"{', '.join(sorted(VECTOR_SETS))}. Install llama-cpp-python with pip, which builds it "
            "for this CPU"
        )
    return names


def peer_name(path):
    import gguf

    kind = gguf.GGUFReader(path).fields["general.file_type"].contents()
    return f"{LLAMA_CPP} {gguf.LlamaFileType(kind).name.removeprefix('MOSTLY_')}"


def prompt(length, seed):
    """Ids that no other prompt begins with, so that nothing is reused. Low ids are raw bytes."""
    return random.Random(seed).choices(range(1000, 20000), k=length)


def seconds_for(tokens, count):
    start = time.perf_counter()
    for _ in range(count):
        next(tokens)
    return time.perf_counter() - start


def work(task):
    """One run in this process. At depth 0 it also times the start and a prefill."""
    if task["engine"] == BASELINE:
        engine = Transformers(task["model"], task["threads"])
    elif task["engine"].startswith(LLAMA_CPP):
        engine = LlamaCpp(task["files"][task["engine"]], task["threads"])
    else:
        engine = Pumice(task["model"], task["threads"], *task["engine"].split()[1:])
    result = dict(engine.facts)
    tokens = engine.generate(prompt(task["depth"] or 32, seed=0))
    next(tokens)
    first_token = time.time() - task["started"]
    seconds_for(tokens, 4)
    result["decode"] = DECODE / seconds_for(tokens, DECODE)
    if task["depth"] == 0:
        result["first_token"] = first_token
        seconds_for(engine.generate(prompt(PREFILL, seed=1)), 1)
        result["prefill"] = PREFILL / seconds_for(engine.generate(prompt(PREFILL, seed=2)), 1)
    return result


def run(command):
    """A command's JSON output, and its peak resident memory in MB."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command[0]} failed with status {process.returncode}")
    return json.loads(output), usage.ru_maxrss * 1024 / 1e6


def measure(engine, depth, options):
    task = {"engine": engine, "depth": depth, "model": options.model, "files": options.files}
    task |= {"threads": options.threads, "started": time.time()}
    python = options.llama_python if engine in options.files else sys.executable
    result, peak = run([python, __file__, "--task", json.dumps(task)])
    return result | {"peak_mb": peak}


def print_table(header, rows):
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")


def report(results, engines, options):
    def cell(engine, depth, key, form):
        values = results[engine, depth].get(key)
        return form.format(statistics.median(values)) if values else "-"

    def ratio(engine, other, key):
        pairs = zip(results[engine, 0][key], results[other, 0][key], strict=True)
        ratios = [ours / theirs for ours, theirs in pairs]
        return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"

    print(f"Measured on this {platform.machine()} CPU with {options.threads} threads, no NPU.")
    print(f"{options.model}; medians of {options.repeats} runs; ratios with their range.")
    columns = {
        "Decode, tokens/s": (0, "decode", "{:.1f}"),
        f"Prefill of {PREFILL}, tokens/s": (0, "prefill", "{:.0f}"),
        "Process start to first token, s": (0, "first_token", "{:.2f}"),
        "Peak RSS, MB": (0, "peak_mb", "{:.0f}"),
        "Packed weights, MB": (0, "weights_mb", "{:.0f}"),
    }
    for depth in options.depths:
        columns[f"Decode at {depth}, tokens/s"] = (depth, "decode", "{:.1f}")
        columns[f"Peak RSS at {depth}, MB"] = (depth, "peak_mb", "{:.0f}")
    rows = [[name, *(cell(e, *column) for e in engines)] for name, column in columns.items()]
    print_table(["", *engines], rows)
    ours = [engine for engine in engines if engine.startswith("pumice")]
    rows = [
        [f"{key.capitalize()} over {other}", *(ratio(engine, other, key) for engine in ours)]
        for other in engines[1:]
        for key in ("decode", "prefill")
    ]
    print_table(["", *ours], rows)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant", nargs="+", default=["w8a8"])
    parser.add_argument("--devices", nargs="+", default=["emulator", "cpu"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--depths", type=int, nargs="*", default=[400, 4000], help="context sizes")
    parser.add_argument("--gguf", nargs="+", default=[], help="the same model, for llama.cpp")
    parser.add_argument("--no-transformers", action="store_true", help="leave the baseline out")
    parser.add_argument("--llama-python", default=sys.executable, help="one that has llama_cpp")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    return parser.parse_args()


def main():
    options = parse_options()
    if options.task:
        print(json.dumps(work(json.loads(options.task))))
        return
    ours = [f"pumice {device} {quant}" for device in options.devices for quant in options.quant]
    if options.gguf:
        print("llama.cpp is built for:", ", ".join(peer_instruction_sets(options.llama_python)))
    options.files = {peer_name(path): path for path in options.gguf}
    engines = [*ours, *[BASELINE] * (not options.no_transformers), *options.files]
    for engine in ours:  # packing, and any calibration, go to the cache before a run is timed
        print(f"loading once: {engine}", file=sys.stderr)
        _, device, quant = engine.split()
        choices = ["--device", device, "--quant", quant, "-n", 0, "--json"]
        run([sys.executable, "-m", "pumice", "generate", options.model, "Hi", *choices])
    results = defaultdict(lambda: defaultdict(list))
    for repeat in range(options.repeats):
        for depth in [0, *options.depths]:
            for engine in ours if depth else engines:
                print(f"run {repeat + 1}, context {depth}: {engine}", file=sys.stderr)
                for key, value in measure(engine, depth, options).items():
                    results[engine, depth][key].append(value)
    report(results, engines, options)


if __name__ == "__main__":
    main()
