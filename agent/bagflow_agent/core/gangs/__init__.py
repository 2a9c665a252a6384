"""Tasks of several ranks. A gang is the agents chosen for one start of such a task. See docs/parallel-tasks.md.

The agent that holds the task is its planner until every member holds its slots. Then the agent of rank 0
leads it, so that a running task depends on no agent that it does not run on.
"""
