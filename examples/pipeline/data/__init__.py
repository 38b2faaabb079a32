"""Domains, dataset readers, cached features and task loading."""
