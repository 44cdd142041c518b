"""A shutdown flag, polled by work that signals cannot interrupt, such as an engine build."""

# A plain bool, because the lock of a `threading.Event` could deadlock in a signal handler.
requested = False
