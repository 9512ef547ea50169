"""Why something was compiled, what that cost, and how to avoid it.

misses, causes                     the subscribers to `fuser.events`, and `no_recompiles`
keys, variants, traces, guards     the cause of each level of miss, as a list of changes
calls, conditions, advice          the values, the condition and the advice in a change
events, report                     what a user gets
audience, logfile                  who gets it: watches, `logging` and the log file
explanation, pictures, page        `fd.explain`, graphs with their segments, and the HTML page
"""
