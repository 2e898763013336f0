"""One offline HTML page about runs, from their folders alone. Nothing here imports torch."""
