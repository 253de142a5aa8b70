"""Runs functions in processes of their own."""

import multiprocessing


def exit_codes(*calls):
    """Runs each `(function, *arguments)` at once. A process that hangs is killed, and its code is None."""
    context = multiprocessing.get_context("forkserver")  # imports torch once for all tests
    context.set_forkserver_preload(["pixelrs", "pytest"])
    processes = [context.Process(target=function, args=arguments) for function, *arguments in calls]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(120)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
