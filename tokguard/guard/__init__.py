"""The stages of a run: observe, judge, repair, report."""
