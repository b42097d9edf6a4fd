"""What each study's results show: a module of `studies` has one of the same name here.

It has a TITLE, an ABOUT, CLAIMS (the supplement's section and its statement), `departures(preset)`,
and `read(results)`, which gives a `Findings` with one outcome for each claim.

`read` gets every label with two seeds or more. If the module sets GROUPED, it gets instead each
group, the part of a label before its comma, in which every label has a result.
"""

from fastsb.experiments.findings._comparisons import grouped
from fastsb.experiments.findings._content import Findings, Outcome, Plot, Results, Table
from fastsb.experiments.findings._statistics import RULES
