"""Runs: responses that are generated as jobs, which are journaled, leased, taken over and followed.

Nothing here knows HTTP. The Responses API supplies the writer that turns a run's steps into events.
"""
