"""The results as Markdown tables and as a plot."""

from functools import partial
from statistics import geometric_mean

from benchmarks.measure import loses

_TITLES = {
    "eager": "eager",
    "onnx_runtime": "ONNX Runtime",
    "inductor": "Inductor, dynamic",
    "inductor_static": "Inductor, static",
    "fuser": "fuser backend",
    "fuser_jit": "`fuser.jit`",
    "inductor_graphs": "Inductor, CUDA graphs",
    "fuser_graphs": "fuser, CUDA graphs",
    "aot_eager": "`aot_eager`",
}


def _time(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}" if seconds * scale < 999.5 else f"1000 {unit}"


def _table(title, header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return f"### {title}\n\n" + "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _ratios(rows, slower, faster):
    return [row["seconds"][slower] / row["seconds"][faster] for row in rows]


def _workloads(title, rows):
    names = list(rows[0]["seconds"])
    pairs = [("inductor", "fuser"), ("inductor_static", "fuser"), ("eager", "fuser_jit")]
    header = [
        "workload",
        *map(_TITLES.get, names),
        "backend over Inductor",
        "over static Inductor",
        "jit over eager",
        "jit's share of copy",
    ]
    lines = [
        [
            row["workload"],
            *(_time(row["seconds"][name]) for name in names),
            *(f"{_ratios([row], *pair)[0]:.2f}x" for pair in pairs),
            f"{row['copy_seconds'] / row['seconds']['fuser_jit']:.0%}",
        ]
        for row in rows
    ]
    for label, summary in (("**geometric mean**", geometric_mean), ("**least**", min)):
        cells = [f"**{summary(_ratios(rows, *pair)):.2f}x**" for pair in pairs]
        lines.append([label, *[""] * len(names), *cells, ""])
    return _table(title, header, lines)


def _by_contender(title, first_column, rows):
    names = [name for name in _TITLES if any(name in times for times in rows.values())]
    lines = [[label, *(_time(t[n]) if n in t else "" for n in names)] for label, t in rows.items()]
    return _table(title, [first_column, *map(_TITLES.get, names)], lines)


def _calls(calls):
    shapes, key = calls["new_shapes"], calls["new_key"]
    rows = {"2x60 sliced softmax": calls["tiny_softmax"]}
    rows |= {
        f"a {kind} shape": {n: t[kind] for n, t in shapes.items()} for kind in ("new", "repeated")
    }
    note = (
        f"A new key whose kernel exists, in a fusion of {key['ops']} ops: {_time(key['seconds'])}."
    )
    softmax = calls["definition"]
    note += (
        f"\n\n`softmax(x[:, a:b] * c)` at 1024x1025 from a `FusionDefinition`: "
        f"{softmax['kernels']} kernel, {_time(softmax['fuser'])} against eager's "
        f"{_time(softmax['eager'])} ({softmax['eager'] / softmax['fuser']:.2f}x). "
        f"Its first call, in a new process with empty caches, takes {_time(softmax['first'])}."
    )
    return _by_contender("Single calls", "call", rows) + "\n\n" + note


def _products(title, cases):
    """Each cell is the speed of `jit` over eager's, and its share of the peak that limits it."""

    def cell(row):
        share = row["least"] / row["seconds"]["fuser_jit"]
        (speed,) = _ratios([row], "eager", "fuser_jit")
        return f"{speed:.2f}x, {share:.0%} {row['limit'][0].upper()}"

    counts = list(next(iter(cases.values())))
    lines = [[name, *map(cell, rows.values())] for name, rows in cases.items()]
    ratios = _ratios([r for rows in cases.values() for r in rows.values()], "eager", "fuser_jit")
    summary = f"Geometric mean **{geometric_mean(ratios):.2f}x**, least **{min(ratios):.2f}x**."
    return _table(title, ["rows", *map(str, counts)], lines) + "\n\n" + summary


def _serving(rows):
    names = ("eager", "onnx_runtime", "fuser", "fuser_jit")

    def line(label, times):
        ours = times["fuser_jit"]
        return [
            label,
            *(_time(times[name]) if name in times else "" for name in names),
            *(f"{times[peer] / ours:.2f}x" if peer in times else "" for peer in names[:2]),
            f"{times['read'] / ours:.0%}" if "read" in times else "",
        ]

    ratios = ["jit over eager", "jit over ONNX Runtime", "jit's share of read bandwidth"]
    header = ["step", *map(_TITLES.get, names), *ratios]
    return _table("Serving", header, [line(*item) for item in rows.items()])


def _dynamic(rows):
    def line(name, row):
        times = row["seconds"]
        speeds = [f"{times['eager'] / times[n]:.2f}x" if n in times else "" for n in names]
        return [name, str(row["plans"]), _time(times["eager"]), *speeds]

    names = ("fuser_jit", "fuser")
    header = ["workload", "plans", "eager", "jit over eager", "backend over eager"]
    return _table("Random bounds, and sizes from data", header, [line(*x) for x in rows.items()])


def _training(rows):
    names = list(next(iter(rows.values()))["seconds"])
    lines = [
        [label, *(f"{_time(r['seconds'][n])}, {r['peak_bytes'][n] / 1e6:.0f} MB" for n in names)]
        for label, r in rows.items()
    ]
    return _table("Training", ["three steps, and peak memory", *map(_TITLES.get, names)], lines)


def _sweep(rows):
    speeds = {name: times["eager"] / times["fuser_jit"] for name, times in rows.items()}
    losses = {name: rows[name] for name in sorted(rows, key=speeds.get) if loses(rows[name])}
    summary = (
        f"Over {len(rows)} calls, the geometric mean is {geometric_mean(speeds.values()):.2f}x "
        f"eager. These {len(losses)} take more than 1.25x eager's time plus 5 µs."
    )
    return _by_contender("Losses in the sweep", "call", losses).replace(
        "\n\n", f"\n\n{summary}\n\n"
    )


def _all_products(products):
    parts = [
        _products("Products with their neighbours", products["fused"]),
        _products("Plain products", products["plain"]),
        "Each cell is the speed of `fuser.jit` over eager's, and its share of the peak that "
        f"limits it: F for {products['peak_flops'] / 1e9:.0f} GFLOPS, B for read bandwidth.",
    ]
    return "\n\n".join(parts)


def _all_workloads(scales):
    return "\n\n".join(_workloads(f"Workloads, {s}", rows) for s, rows in scales.items() if rows)


def _gpu_models(rows):
    steps = {}
    for name, times in rows.items():
        steps.setdefault(name.partition(":")[0], {}).update(times)
    return _by_contender("Models, from configurations", "step", steps)


def _start(times):
    eager, load = times["eager"], times["load"]
    return (
        "### Starting\n\nFrom the end of `import torch`, MiniLM's first result takes "
        f"{_time(load)} when exported, and {_time(eager)} in eager ({eager / load:.1f}x)."
    )


def _stream(stream):
    rows = {what: {n: t[what] for n, t in stream.items()} for what in ("total", "p50", "p99")}
    return _by_contender("1,000 changing shapes, from cold", "time", rows)


_SECTIONS = {
    "serving": _serving,
    "models": partial(_by_contender, "Models", "step"),
    "gpu_models": _gpu_models,
    "training": _training,
    "optimizers": partial(_by_contender, "Optimizers", "step"),
    "first": partial(_by_contender, "Time to the first result", "program"),
    "start": _start,
    "products": _all_products,
    "workloads": _all_workloads,
    "dynamic": _dynamic,
    "stream": _stream,
    "calls": _calls,
    "host": partial(_by_contender, "Host time of a call", "call"),
    "sweep": _sweep,
}
"""Models first, then the workloads, then the losses."""


def markdown(results):
    parts = [", ".join(f"{name}: {value}" for name, value in results["machine"].items()) + "."]
    parts += [write(results[name]) for name, write in _SECTIONS.items() if results.get(name)]
    parts += [
        f"### {name} FAILED\n\n```\n{failure}```"
        for failures in results.get("failures", {}).values()
        for name, failure in failures.items()
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def plot(results, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot, ticker

    scales = {scale: rows for scale, rows in results["workloads"].items() if rows}
    figure, axes = pyplot.subplots(
        1, len(scales), figsize=(3 * len(scales) + 3, 6), sharey=True, squeeze=False
    )
    styles = {"inductor": "C1x", "inductor_static": "C3+", "fuser": "C0o", "fuser_jit": "C2D"}
    for axis, (scale, rows) in zip(axes[0], scales.items()):
        labels = [row["workload"] for row in rows]
        for name, style in styles.items():
            axis.plot(
                _ratios(rows, "eager", name),
                labels,
                style,
                markersize=5,
                label=_TITLES[name].strip("`"),
            )
        axis.axvline(1, color="grey", linewidth=1)
        axis.set(xscale="log", title=scale, xlabel="speed over eager")
        axis.xaxis.set_major_locator(ticker.LogLocator(base=2))
        axis.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axis.xaxis.set_minor_locator(ticker.NullLocator())
        axis.grid(alpha=0.3)
    axes[0][0].invert_yaxis()
    figure.legend(*axes[0][0].get_legend_handles_labels(), loc="upper center", ncols=len(styles))
    figure.tight_layout(rect=(0, 0, 1, 0.95))
    figure.savefig(path, dpi=90)
