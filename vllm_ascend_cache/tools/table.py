"""Tables for the terminal."""

import io
from collections.abc import Collection, Mapping, Sequence

# No cell is ever wrapped or cut, so that a table can be piped and pasted.
_WIDTH = 10_000


def table(rows: Sequence[Mapping[str, str]], left: Collection[str] = ()) -> str:
    """Each row maps headings to cells. The columns named in `left` hold text, and the others numbers."""
    from rich.console import Console
    from rich.table import Column, Table

    headings = dict.fromkeys(heading for row in rows for heading in row)
    columns = (Column(heading, justify="left" if heading in left else "right") for heading in headings)
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(row.get(heading, "") for heading in headings))
    text = io.StringIO()
    Console(file=text, width=_WIDTH, color_system=None, markup=False, emoji=False, force_jupyter=False).print(grid)
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))
