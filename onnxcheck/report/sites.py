"""What a conversion costs, as plain lines: the ranking of its sites, and the remedy."""

import json
from collections.abc import Iterator

from onnxcheck.findings import Remedy, Report
from onnxcheck.report import words

_MOST_SITES = 8
_MOST_NAMES = 40


def ranking(report: Report, verbose: bool) -> Iterator[str]:
    """A table, with its heading first. Sites at equal precision have their findings instead."""
    if not any(site.precision for site in report.sites):
        return
    yield f"{'impact':>9} {'own error':>9} {'SQNR':>8} {'clipped':>7}  {'type':8} site"
    for site in report.sites if verbose else report.sites[:_MOST_SITES]:
        impact, error = ("special" if x is None else f"{x:.2g}" for x in (site.impact, site.local_error))
        sqnr = "" if site.sqnr is None else f"{site.sqnr:.0f} dB"
        clipped = "" if site.clipped is None else f"{site.clipped:.2%}"
        where = (
            f"{site.module} ({', '.join(dict.fromkeys(site.op_types))})"
            if site.module
            else words.span(site.nodes)
        )
        yield f"{impact:>9} {error:>9} {sqnr:>8} {clipped:>7}  {site.precision:8} {where}"
    if not verbose and (rest := report.sites[_MOST_SITES:]):
        yield f"{words.count(len(rest), 'more site')} with --verbose"


def remedy(found: Remedy, verbose: bool) -> tuple[str, str]:
    """A sentence, and the list to paste."""
    figures = "".join(f", {name} {value:.4g}" for name, value in found.figures.items())
    sentence = (
        f"with {words.count(len(found.nodes), 'node')} kept in float, the relative error was "
        f"{found.relative_error:.2g}{figures}. They hold {100 * found.weight_share:.3g}% of the weights. "
        "For nodes_to_exclude or node_block_list:"
    )
    short = verbose or len(found.nodes) <= _MOST_NAMES
    return sentence, json.dumps(found.nodes) if short else "the list is in --json and --verbose"
