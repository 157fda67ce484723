"""One training step of a model the size of Qwen3.5-0.8B, offloaded and in plain PyTorch.

    python benchmarks/training_step.py [--layers 24] [--tokens 1024] [--device emulator] [--profile]

The weights are random. A step is forward, backward and fused AdamW, in float32. Each engine runs in
a process of its own, on the same number of threads. The emulator's measured time says nothing of a
board's. So the work of its last step is counted, and priced for a board by step_price.py.
"""

import argparse
import json
import os
import platform
import resource
import subprocess
import sys
import time
from contextlib import nullcontext

PLAIN = "PyTorch"
MOST_SECONDS = 12
MOST_GIB = 15


def make_model(options):
    import torch
    import transformers

    kinds = ["linear_attention"] * 3 + ["full_attention"]
    config = transformers.Qwen3_5TextConfig(
        vocab_size=options.vocabulary,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=options.layers,
        layer_types=[kinds[layer % 4] for layer in range(options.layers)],
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):  # time steps from 0.001 to 0.1, so that states last
            parameter.data.uniform_(-6.9, -2.3)
    return model


def work(options):
    """Runs the steps in this process. The figures are those of the last."""
    import torch
    import transformers
    from step_price import StepPrice

    import pumice
    from pumice.host import threads

    transformers.logging.set_verbosity_error()
    torch.set_num_threads(options.threads)
    threads.set_count(options.threads)
    model = make_model(options)
    ids = torch.randint(options.vocabulary, (1, options.tokens))
    device = None if options.engine == PLAIN else pumice.open(options.device)
    price = StepPrice(device) if device and device.emulated else None
    if device:
        pumice.torch.offload(model, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    result = {"parameters": model.num_parameters() / 1e6, "losses": [], "steps": []}
    for step in range(options.steps):
        before = device and device.stats
        with price.counting() if price and step == options.steps - 1 else nullcontext():
            times = [time.perf_counter()]
            loss = model(ids, labels=ids).loss
            times.append(time.perf_counter())
            loss.backward()
            times.append(time.perf_counter())
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter())
        result["losses"].append(loss.item())
        result["steps"].append(times[3] - times[0])
        print(f"{options.engine}, step {step + 1}: {times[3] - times[0]:.1f} s", file=sys.stderr)
    for index, phase in enumerate(("forward", "backward", "optimizer")):
        result[phase] = times[index + 1] - times[index]
    if device:
        for name, unit in (("submits", 1), ("tasks", 1), ("bytes_synced", 1e9), ("npu_macs", 1e9)):
            result[name] = (getattr(device.stats, name) - getattr(before, name)) / unit
        result |= {"held": device.stats.bytes_allocated / 2**30, "device": device.describe()}
    if price:
        result |= {"predicted": sum(price.parts().values()), "table": price.table(options.profile)}
    return result | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def measure(engine):
    command = [sys.executable, __file__, *sys.argv[1:], "--engine", engine]
    finished = subprocess.run(command, stdout=subprocess.PIPE)
    if finished.returncode:
        print(f"{engine} failed with status {finished.returncode}", file=sys.stderr)
        return {}
    result = json.loads(finished.stdout)
    losses = ", ".join(f"{loss:.5f}" for loss in result["losses"])
    return result | {"first": result["steps"][0], "last": result["steps"][-1], "losses": losses}


ROWS = {
    "Last step, s (measured)": ("last", ".1f"),
    "- forward": ("forward", ".1f"),
    "- backward": ("backward", ".1f"),
    "- AdamW": ("optimizer", ".1f"),
    "First step, which compiles, s (measured)": ("first", ".1f"),
    "Loss at each step": ("losses", "s"),
    "Peak resident memory, GiB (measured)": ("peak", ".1f"),
    "Device memory, GiB (counted)": ("held", ".2f"),
    "Submits in a step (counted)": ("submits", ",.0f"),
    "Tasks in a step (counted)": ("tasks", ",.0f"),
    "GB synced in a step (counted)": ("bytes_synced", ".1f"),
    "GMACs on the NPU in a step (counted)": ("npu_macs", ",.0f"),
    "A step on a board, s (predicted)": ("predicted", ".2f"),
}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--vocabulary", type=int, default=248320)
    parser.add_argument("--steps", type=int, default=2, choices=range(1, 100), metavar="N")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--no-pytorch", action="store_true", help="leave out plain PyTorch")
    parser.add_argument("--profile", action="store_true", help="price each kernel and operator")
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    return parser.parse_args()


def main():
    options = parse_options()
    if options.engine:
        print(json.dumps(work(options)))
        return
    ours = measure("pumice") or sys.exit(1)
    plain = {} if options.no_pytorch else measure(PLAIN)
    print(f"{ours['parameters']:.0f}M parameters, {options.layers} layers, {options.tokens} tokens")
    print(f"{platform.machine()} CPU with {options.threads} threads; {ours['device']}\n")
    print(f"| | pumice | {PLAIN} |\n| --- | --- | --- |")
    for title, (key, form) in ROWS.items():
        cells = (format(result[key], form) if key in result else "-" for result in (ours, plain))
        print(f"| {title} | {' | '.join(cells)} |")
    if "table" in ours:
        print("\nThe last step's work (counted), and its time on a board (predicted):\n")
        print(ours["table"])
    if ours.get("predicted", 0) > MOST_SECONDS or ours["peak"] > MOST_GIB:
        sys.exit(f"A step must take at most {MOST_SECONDS} s and {MOST_GIB} GiB.")


if __name__ == "__main__":
    main()
