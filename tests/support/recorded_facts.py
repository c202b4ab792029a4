"""Reads the facts of a session back from its file."""

from gpuviz.session.run import Run
from gpuviz.session.tables.model_rows import ModuleFacts, ParameterFacts


def notes_of(session):
    (trace,) = Run.open(session.path).traces
    return trace.notes


def calls_of(session):
    """Each call, with its module's class and its inputs looked up."""
    notes = notes_of(session)
    return [
        call._replace(
            module=notes.module_facts[call.module].kind, inputs=call.inputs and notes.inputs[call.inputs].tensors
        )
        for call in notes.calls.typed(notes.calls.rows)
    ]


def loaders_of(session):
    """The loader of each fetch."""
    notes = notes_of(session)
    return [notes.loaders[number] for number in notes.fetches.rows["loader"].tolist()]


def trees_of(session):
    """For each model of the last census, its modules' rows by their names."""
    notes = notes_of(session)

    def tree(own):
        inside = [row for row in notes.module_facts.values() if row.parent == own.number]
        found = {notes.modules[own.number].name: own}
        for row in sorted(inside, key=lambda row: row.place):
            found |= tree(row)
        return found

    return [tree(notes.module_facts[number]) for number in notes.censuses[max(notes.censuses)].models]


def typed(tree):
    """A tree comes back from the job's process as plain lists."""
    rows = {name: ModuleFacts(*row) for name, row in tree.items()}
    return {name: row._replace(parameters=[ParameterFacts(*p) for p in row.parameters]) for name, row in rows.items()}
