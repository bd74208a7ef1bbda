"""Shows tokens as HTML, coloured by their shares."""

import html
from collections.abc import Sequence

# Okabe and Ito's orange and blue, which all common kinds of colour vision tell apart. They are
# translucent, so the page's own text colour stays legible, in a light theme and in a dark one.
POSITIVE = "213, 94, 0"
NEGATIVE = "0, 114, 178"
MAX_OPACITY = 0.65

TEXT_STYLE = (
    "white-space: pre-wrap; overflow-wrap: anywhere; font-family: monospace; line-height: 1.6"
)
# Notebooks would typeset what lies between two dollar signs, unless it has one of these classes.
NO_MATHS = "tex2jax_ignore mathjax_ignore"


class Html(str):
    """A string that a notebook shows as HTML."""

    def _repr_html_(self) -> str:
        return str(self)


def coloured(tokens: Sequence[str], shares: Sequence[float]) -> Html:
    largest = max(map(abs, shares), default=0.0) or 1.0
    spans = []
    for token, share in zip(tokens, shares, strict=True):
        colour = POSITIVE if share > 0 else NEGATIVE
        opacity = MAX_OPACITY * abs(share) / largest
        style = f"background-color: rgba({colour}, {opacity:.3f})"
        if "\n" in token and not token.strip("\r\n"):  # or it would have no width to colour
            style += "; padding-left: 1ch"
        spans.append(f'<span title="{share:+.4g}" style="{style}">{_escaped(token)}</span>')
    return Html(f'<div class="{NO_MATHS}" dir="auto" style="{TEXT_STYLE}">{"".join(spans)}</div>')


def _escaped(token: str) -> str:
    """In ASCII, so that a file reads the same in any encoding."""
    return html.escape(token).encode("ascii", "xmlcharrefreplace").decode()
