"""The int64 table through which `FileSet.run` and a compiled reader tell each other of files, with a row for each."""

# The columns. DESCRIPTOR is -1 for a file to be opened by the path that starts at NAME. CTIME_NS is 0 where it is not
# watched. The reader sets OUTCOME.
DESCRIPTOR, NAME, SIZE, MTIME_NS, CTIME_NS, OUTCOME = range(6)
SOUND, DOUBTED, FAILED, UNOPENED = range(4)
