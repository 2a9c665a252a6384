"""One agent's decisions, with no I/O, clock or global randomness. Start at `node`, and at `lifecycle.table`.

Each layer imports only from those after it: node; workload; gangs; holding and keeping; log, routing and the
policies (resources, prediction, locality, balancing); shared; effects and lifecycle.
"""
