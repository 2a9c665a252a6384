"""The processes that start tasks. They import only the standard library, and little of that.

agent -> launcher -> one shepherd for each busy slot -> the task and whatever it starts
"""
