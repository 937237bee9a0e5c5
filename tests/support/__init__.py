"""Shared test code: optimizer cases, independent references and runners."""
