"""Private names of other libraries, and the differences between their versions. One file for each subject."""
