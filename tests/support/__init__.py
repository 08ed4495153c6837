"""Helpers, fixtures and test doubles that test modules share."""
