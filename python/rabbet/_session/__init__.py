"""onnxruntime's Python interface, so that a script switches with `import rabbet as ort`."""
