"""How a command does its work and writes its output: resumably, in parallel, and atomically.

A command describes itself as a `Job`, opens an `Output`, runs its tasks, and publishes the result.
The driver is the process that the user started, and workers are the processes that run its tasks.

The output:
    job             The command, options and inputs that decide an output.
    output          Locks an output, stages the new files, and publishes them. Start here.
    file_output     The outputs that are a single file or page, and not a folder.
    permission      The checks that decide whether a job may write to an output.
    work_folder     The hidden folder in which an output is built.
    publishing      Moves the staged files into place, in a way that survives a kill.
    ledger          A finished output's list of its files, with the job that made them.
    lock            The lock that keeps a second run off an output.
    older_releases  Recognises the outputs of releases that wrote no ledger.

The tasks:
    receipts        Records each finished task, so that a rerun or a later build can skip it.
    executor        Runs a function over tasks, through `local`, `ray` or `threads`.
    local           Hands tasks to workers on this machine, and replaces those that die.
    handles         The driver's side of a local worker: starting it, feeding it and stopping it.
    worker          The main loop of a local worker process.
    forked_call     Computes one value in a fork, while the driver does something else.
    ray             Runs tasks on a Ray cluster.
    threads         Runs tasks in threads of the driver, for work that mostly waits.
"""
