"""Faults to plant, for the tests that they are found."""

from soar import ops
from soar.added_passes import runs_after
from soar.passes.matcher import op
from soar.passes.rewrite import rewrite, rule


@runs_after("recognise_rotary")
def swap_activation(graph, report):
    to_gelu = rule(op("silu", "x"))(lambda m: ops.pointwise("gelu", [m["x"]], m.root.dtype))
    return rewrite(graph, [to_gelu], report)


def texts_of(folder):
    """The sources in a dump's or an artifact's kernels/ folder, by key."""
    return {path.stem: path.read_text() for path in sorted((folder / "kernels").glob("*.py"))}


def edit_kernel(texts, folder, function, old, new, having=""):
    """Writes an edited copy of the first kernel with that function and that text, and returns its key."""
    key = next(key for key, text in texts.items() if key[:-9] == function and old in text and having in text)
    folder.mkdir(exist_ok=True)
    (folder / f"{key}.py").write_text(texts[key].replace(old, new))
    return key
