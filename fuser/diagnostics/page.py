"""A report as one HTML page, with no script and nothing to fetch."""

from html import escape
from importlib.resources import files
from string import Template

from fuser.diagnostics.events import Event, Graphs, Level, Line, counted, duration
from fuser.diagnostics.report import Report, Trigger

_MAX_EVENTS = 500
"""A longer log shows its costliest. The ranking always counts them all."""
_COLOURS = 6
_TICKS = 4


def _text(tag: str, text: object, kind: str = "") -> str:
    """The only way in which a name or a source line reaches the page, besides a bar's title."""
    attribute = f' class="{kind}"' if kind else ""
    return f"<{tag}{attribute}>{escape(str(text))}</{tag}>"


def _level(level: Level) -> str:
    return _text("span", level, f"badge {level.name.lower()}")


def _timeline(shown: dict[int, Event]) -> str:
    start = min(event.time for event in shown.values())
    span = max(max(event.time + event.seconds for event in shown.values()) - start, 1e-3)
    lanes: dict[Level, list[str]] = {level: [] for level in Level}
    for number, event in shown.items():
        left, width = 100 * (event.time - start) / span, 100 * event.seconds / span
        lanes[event.level].append(
            f'<a class="{event.level.name.lower()}" href="#event{number}" '
            f'style="left:{left:.2f}%;width:{width:.2f}%" title="{escape(event.headline)}"></a>'
        )
    rows = [
        f'{_text("div", level)}<div class="lane">{"".join(bars)}</div>'
        for level, bars in lanes.items()
        if bars
    ]
    ticks = (_text("span", duration(span * n / _TICKS) if n else 0) for n in range(_TICKS + 1))
    axis = f'<div></div><div class="axis">{"".join(ticks)}</div>'
    return f'<div class="timeline">{"".join(rows)}{axis}</div>'


def _trigger(trigger: Trigger, longest: float) -> str:
    share = 100 * trigger.seconds / longest if longest else 0
    cost = f'{duration(trigger.seconds)}<div class="share" style="width:{share:.0f}%"></div>'
    cause = [f"{_text('b', trigger.function)} {_level(trigger.level)}"]
    cause += [_text("pre", trigger.source, "source")] if trigger.source else []
    cause.append(_text("pre", "\n".join(trigger.examples)))
    cause += [_text("p", piece, "advice") for piece in trigger.advice]
    counts = _text("td", len(trigger.events)) + _text("td", trigger.kernels_compiled)
    return f"<tr><td>{cost}</td>{counts}<td>{''.join(cause)}</td></tr>"


def _step(number: int, text: object) -> str:
    return _text("span", text, f"step step{number % _COLOURS}")


def _line(line: Line) -> str:
    marks = "".join(_step(number, number + 1) for number in line.steps)
    return f'<div class="node"><span class="marks">{marks}</span>{_text("span", line.text)}</div>'


def _graphs(graphs: Graphs) -> str:
    before = "".join(_text("div", line, "node") for line in graphs.before)
    steps = " ".join(_step(n, f"{n + 1} {name}") for n, name in enumerate(graphs.steps))
    return (
        f'<div class="graphs"><section><h3>Before concretization</h3>{before}</section>'
        f"<section><h3>After, by segment</h3>{''.join(map(_line, graphs.after))}"
        f"<p>{steps}</p></section></div>"
    )


def _event(number: int, event: Event, is_open: bool) -> str:
    stages = ", ".join(f"{name} {duration(seconds)}" for name, seconds in event.stages.items())
    body = [_text("pre", "\n".join([f"called at {event.call_site}", *event.lines(whole=True)]))]
    body += [_text("p", f"Time by stage: {stages}", "quiet")] if stages else []
    body += [_graphs(event.graphs)] if event.graphs else []
    return (
        f"<details{' open' * is_open}><summary>{_level(event.level)} "
        f'{_text("span", event.headline)}</summary><div id="event{number}">{"".join(body)}</div>'
        "</details>"
    )


def _body(report: Report) -> str:
    events = dict(enumerate(report.events, 1))
    by_cost = sorted(events, key=lambda number: -events[number].seconds)[:_MAX_EVENTS]
    shown = {number: events[number] for number in sorted(by_cost)}
    drawn = [number for number in by_cost if events[number].graphs]
    opened = next((number for number in drawn if events[number].changes), (drawn or by_cost)[0])
    triggers = report.triggers()
    longest = max(trigger.seconds for trigger in triggers)
    partial = f"These are the costliest {counted(len(shown), 'event')}."
    return "\n".join(
        [
            "<h2>Timeline</h2>",
            _text("p", partial, "quiet") * (len(shown) < len(events)),
            _timeline(shown),
            "<h2>Triggers, by cost</h2>",
            "<table><tr><th>Time</th><th>Events</th><th>Kernels</th><th>Cause</th></tr>",
            *(_trigger(trigger, longest) for trigger in triggers[:_MAX_EVENTS]),
            "</table><h2>Events</h2>",
            *(_event(number, event, number == opened) for number, event in shown.items()),
        ]
    )


def render(report: Report, title: str) -> str:
    template = Template(files("fuser.diagnostics").joinpath("page.html").read_text("utf-8"))
    body = _body(report) if report.events else ""
    return template.substitute(title=escape(title), summary=escape(report.summary), body=body)
