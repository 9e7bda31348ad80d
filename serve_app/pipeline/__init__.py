"""Ingress's client for Preprocess and Postprocess. The APIs reach the stages only through it."""
