"""The built-in methods of ``postgame analyze``.

Planning a batch imports these modules, so each loads its heavy dependencies only when it runs.
"""
