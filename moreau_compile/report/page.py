"""A web page that needs no other file and runs no script. All text is escaped here, and nowhere else."""

from collections.abc import Callable, Iterable, Sequence
from html import escape

from moreau_compile.errors import first_line

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: #fff; margin: 0 auto; padding: 24px;
  max-width: 1040px }
h1 { font-size: 26px; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 19px; margin: 36px 0 6px; padding-top: 14px; border-top: 1px solid #e4e7eb }
p { margin: 6px 0 12px; color: #52606d; overflow-wrap: anywhere }
p.warning { color: #8a1c1c; background: #fdeeee; border-left: 4px solid #c53030; padding: 10px 14px }
.wide { overflow-x: auto; margin: 12px 0 }
.wide svg { max-width: 100%; height: auto }
.panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 12px 24px }
.panels svg { width: 100%; height: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 4px 18px 4px 0; border-bottom: 1px solid #e4e7eb }
th { color: #52606d; font-weight: 600 }
td.short { white-space: nowrap }
summary { cursor: pointer; color: #0b5c94; margin: 8px 0 }
pre { background: #f5f7fa; padding: 12px; overflow-x: auto; font-size: 13px }
"""
MOST_ROWS_SHOWN = 10


class Page:
    def __init__(self, title: str) -> None:
        self.title, self.parts = title, [f"<h1>{escape(title)}</h1>"]
        self.failures: list[str] = []

    def section(self, heading: str, fill: Callable[[Page], None]) -> None:
        """One that fails says so and costs no other. One that stays empty is left out."""
        start = len(self.parts)
        try:
            fill(self)
        except Exception as error:
            self.failures.append(f"cannot draw '{heading}': {first_line(error)}")
            self.warning(self.failures[-1])
        if len(self.parts) > start:
            self.parts.insert(start, f"<h2>{escape(heading)}</h2>")

    def text(self, text: str) -> None:
        self.parts.append(f"<p>{escape(text)}</p>")

    def warning(self, text: str) -> None:
        self.parts.append(f'<p class="warning">{escape(text)}</p>')

    def table(self, rows: Sequence[Sequence[str]], folded_as: str = "") -> None:
        """The first row is the heading. With `folded_as`, a long table opens on a click."""
        heading = "".join(f"<th>{escape(cell).replace('_', '_<wbr>')}</th>" for cell in rows[0])
        body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>\n" for row in rows[1:])
        table = f'<div class="wide"><table><tr>{heading}</tr>\n{body}</table></div>'
        self.parts.append(_folded(folded_as, table) if folded_as and len(rows) > MOST_ROWS_SHOWN else table)

    def listing(self, title: str, text: str) -> None:
        self.parts.append(_folded(title, f"<pre>{escape(text)}</pre>"))

    def pictures(self, pictures: Iterable[bytes], wide: bool = False) -> None:
        """SVG files from matplotlib, which escapes their text."""
        inline = "".join(svg[svg.index(b"<svg") :].decode() for svg in pictures)
        self.parts += [f'<div class="{"wide" if wide else "panels"}">{inline}</div>'] * bool(inline)

    def __str__(self) -> str:
        policy = "default-src 'none'; style-src 'unsafe-inline'"
        head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        head += f'<meta name="viewport" content="width=device-width"><title>{escape(self.title)}</title>'
        body = "\n".join(self.parts)
        return (
            f'<!doctype html>\n<html lang="en"><head>{head}<style>{_STYLE}</style></head><body>\n{body}</body></html>\n'
        )


def _cell(text: str) -> str:
    return f"<td{' class=short' * (len(text) < 22)}>{escape(text)}</td>"


def _folded(title: str, html: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{html}</details>"
