"""What each task of a named bag reads and writes, so that its success is reused only while that holds.

Tasks are traced, even in a shared directory. An inotify watch would miss files outside the directory and files that
were looked for in vain, and could not say which task read what.
"""
