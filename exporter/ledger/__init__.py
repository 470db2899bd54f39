"""Stores the rows that were seen, and derives each run's history from them.

Rows are facts. Each is stored once, with the file version, offset and time at which it first turned
up, and those never change. Where it lies now and how it reads can change. Everything about resumes
is a pure function of these facts, so a wrong guess needs no undoing. A row goes this way:

    pieces       A worker that has read a whole step also summarises and packs it.
    waiting      It is committed with the place in its file, and waits until the read is complete.
    admitting    It joins its step and is counted, unless `novelty` finds that the step has had it.
    restarts     The step's rows give a sketch: when they were written, and where it began again.
    history      The sketches give the attempts, and so each step's samples. `file_times` adds the
                 restarts that left no rows behind, and `habits` rules out those that are none.

Only steps that show a sign of a restart take part in a derivation, so a plain run costs nothing.
The model test checks that this gives the same as a derivation from all rows.
"""
