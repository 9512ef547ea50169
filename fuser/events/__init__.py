"""What the runtime tells whoever subscribes: plain facts, with no wording and no policy.

bus       `emit` and `subscribe`
misses    a miss in progress, and the time in each of its stages
needs     what a miss needs built, and what came of it
notices   what happens beside a miss, such as an eviction
records   what is remembered of earlier calls, so that a later miss can be compared with them
callers   the user's line that made the call

A call that hits the caches runs nothing in this package.
"""
