"""What each study's results show: a module of `studies` has one of the same name here.

It has a TITLE, an ABOUT, CLAIMS (the supplement's section and its statement), `departures(preset)`,
and `read(results)`, which gives a `Findings` with one outcome for each claim.

`read` gets every label with two seeds or more. If the module sets GROUPED, it gets instead each
group, the part of a label before its comma, in which every label has a result; or, if the module
names a SUFFICIENT setting, in which that one has.

Jobs with fastsb's default training never reach `read`, so no verdict can rest on them. Their
results go to `add_defaults(tables, results, defaults)`, which gives each table their rows.
"""

from fastsb.experiments.findings._comparisons import grouped
from fastsb.experiments.findings._content import Findings, Outcome, Plot, Results, Table, not_run
from fastsb.experiments.findings._statistics import RULES, in_every_setting
