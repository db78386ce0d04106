"""Ratios with their spread, as a Markdown table and a plot."""

from statistics import median

from side_by_side.workloads import NAMES, Workloads

OURS = "Tilewise"
TITLES = {name: getattr(Workloads, name).__doc__ for name in NAMES}
TITLES |= {"launch": "Launch to two short answers", "memory": "Peak memory, GiB"}


def table(results, limits):
    engines = list(results)
    rows = [["Seconds", *engines, "Against the best peer", "Share of the limit"], ["---"] * (len(engines) + 3)]
    for name, title in TITLES.items():
        if name in results[OURS]:
            cells = [_cell(results, engine, name) for engine in engines]
            share = f"{limits[name] / median(_values(results[OURS][name])):.0%}" if name in limits else ""
            rows.append([title, *cells, _ratio(results, name), share])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(results, path):
    from matplotlib import pyplot

    names = [name for name in TITLES if name in results[OURS] and name != "memory"]
    figure, axes = pyplot.subplots(figsize=(9, 0.62 * len(names) + 1), layout="constrained")
    height = 0.85 / len(results)
    for index, engine in enumerate(results):
        shown = [(at, name) for at, name in enumerate(names) if _comparable(results, engine, name)]
        ratios = [median(_values(results[engine][name])) / median(_values(results[OURS][name])) for _, name in shown]
        bars = axes.barh([at + index * height for at, _ in shown], ratios, height, label=engine)
        axes.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
    axes.set_yticks([at + 0.42 - height / 2 for at in range(len(names))], [TITLES[name] for name in names])
    axes.set(xscale="log", xlabel="Time as a multiple of Tilewise's")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(results))
    figure.savefig(path, dpi=100)


def _values(rounds):
    return [each["seconds"] for each in rounds]


def _comparable(results, engine, name):
    """Only the same work counts: the same prompt and answer lengths, give or take a token for a start token."""
    theirs, ours = results[engine].get(name), results[OURS][name]
    if not theirs:
        return False
    pairs = (pair for a, b in zip(theirs, ours, strict=False) for pair in zip(a["lengths"], b["lengths"], strict=True))
    return all(abs(a[0] - b[0]) <= 1 and a[1] == b[1] for a, b in pairs)


def _cell(results, engine, name):
    if not results[engine].get(name):
        return ""
    if not _comparable(results, engine, name):
        return "other work"
    values = _values(results[engine][name])
    return f"{median(values):.3g}" + (f" ({min(values):.3g}-{max(values):.3g})" if len(values) > 1 else "")


def _ratio(results, name):
    peers = [engine for engine in results if not engine.startswith(OURS) and _comparable(results, engine, name)]
    if not peers:
        return ""
    best = min(peers, key=lambda engine: median(_values(results[engine][name])))
    theirs, ours = _values(results[best][name]), _values(results[OURS][name])
    low, high = min(theirs) / max(ours), max(theirs) / min(ours)
    return f"**{median(theirs) / median(ours):.2f}x** {best}" + (f" ({low:.2f}-{high:.2f})" if low < high else "")
