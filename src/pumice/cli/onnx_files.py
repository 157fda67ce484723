"""`pumice plan`, `bench` and `verify` for an ONNX file."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pumice.cli.common import print_json, require_packages

if TYPE_CHECKING:
    from pumice.compiler.target import Target
    from pumice.runtime.device import Device


def is_onnx(words: Sequence[str]) -> bool:
    return bool(words) and words[0].lower().endswith(".onnx")


def _loaded(words: Sequence[str]) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its inputs, and what a report says of both."""
    require_packages("An ONNX file", "onnx")
    from pumice.onnx.measure import sample_feeds
    from pumice.onnx.read import read

    feeds = sample_feeds(model := read(words[0]), words[1:])
    return model, feeds, {"model": words[0], "inputs": {n: x.shape for n, x in feeds.items()}}


def _print_model(facts: dict[str, Any]) -> None:
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in facts["inputs"].items())
    print(f"model      {facts['model']}, for {shapes}")
    if macs := facts["npu_macs"] + facts["cpu_macs"]:
        print(f"MACs       {macs / 1e6:,.1f} million, {facts['npu_macs'] / macs:.2%} on the NPU")
    synced = f", {facts['bytes_synced']:,} bytes synced" if "bytes_synced" in facts else ""
    print(f"a run      {facts['tasks']} task(s) in {facts['submits']} submit(s){synced}")


def _print_prediction(facts: dict[str, Any]) -> None:
    npu, cpu = facts["device_us"] / 1000, facts["host_us"] / 1000
    print(f"predicted  {npu + cpu:.2f} ms: {npu:.2f} on the NPU and {cpu:.2f} on the CPU")
    if slowest := sorted(facts["cpu_ops_us"].items(), key=lambda item: -item[1])[:5]:
        print("CPU's ops  " + ", ".join(f"{name} {us / 1000:.2f} ms" for name, us in slowest))


def plan(words: Sequence[str], target: "Target") -> dict[str, Any]:
    model, feeds, facts = _loaded(words)
    from pumice.onnx.measure import predict

    return facts | predict(model, feeds, target)


def print_plan(facts: dict[str, Any]) -> None:
    _print_model(facts)
    _print_prediction(facts)


def bench(words: Sequence[str], npu: "Device", as_json: bool) -> None:
    model, feeds, facts = _loaded(words)
    from pumice.onnx import InferenceSession, measure
    from pumice.runtime.device import backend_of
    from pumice.runtime.opening import open_device

    facts |= {"device": npu.describe(), "emulated": npu.emulated}
    facts["predicted"] = measure.predict(model, feeds, backend_of(npu).target)
    session = InferenceSession(words[0], npu)
    facts |= measure.counted(session, feeds)[1] | {"measured_us": measure.timed(session, feeds)}
    with open_device("cpu") as cpu:
        facts["measured_cpu_us"] = measure.timed(InferenceSession(words[0], cpu), feeds)
    if as_json:
        return print_json(facts)
    print(f"device     {facts['device']}")
    _print_model(facts)
    on_device, on_cpu = facts["measured_us"] / 1000, facts["measured_cpu_us"] / 1000
    print(f"measured   {on_device:.2f} ms on this device, and {on_cpu:.2f} ms on the CPU alone")
    _print_prediction(facts["predicted"])
    if npu.emulated:
        print("The measured times are this machine's, and say nothing of a board.")


def verify(words: Sequence[str], device: str | None, as_json: bool) -> None:
    model, feeds, facts = _loaded(words)
    from pumice.onnx import InferenceSession, measure
    from pumice.runtime.opening import open_device

    with open_device(device) as opened:
        session = InferenceSession(words[0], opened)
        results, counts = measure.counted(session, feeds)
        facts |= counts | {"device": opened.describe()}
    outputs = zip(session.get_outputs(), results, measure.reference(model, feeds), strict=True)
    facts["outputs"] = {x.name: measure.agreement(found, wanted) for x, found, wanted in outputs}
    if as_json:
        return print_json(facts)
    print(f"device     {facts['device']}")
    _print_model(facts)
    inputs = words[1] if words[-1].endswith(".npz") else "made-up inputs"
    print(f"Against float32 in NumPy, measured on {inputs}:")
    for name, found in facts["outputs"].items():
        correlation, error = (
            "undefined" if found[key] is None else format(found[key], form)
            for key, form in (("correlation", ".6f"), ("error", ".2g"))
        )
        print(f"{name:<10} correlation {correlation}, largest error {error} of the largest value")
