"""A contract for import-linter, which `make lint` runs."""

from importlinter import Contract, ContractCheck, output


def owner(module):
    """The package within which a module may be imported; "" if it is not private."""
    package, private, _ = module.rpartition("._")
    return package if private else ""


class PrivateModules(Contract):
    def check(self, graph, verbose):
        found = [
            f"{importer} -> {module}"
            for module in sorted(filter(owner, graph.modules))
            for importer in graph.find_modules_that_directly_import(module)
            if not f"{importer}.".startswith(f"{owner(module)}.")
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)
