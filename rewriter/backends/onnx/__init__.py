"""Sections as ONNX models."""
