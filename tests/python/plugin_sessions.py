"""Sessions of the real onnxruntime with Rabbet's plug-in."""

import functools
import os

import onnx
import onnxruntime

import rabbet as rb

NAME = "RabbetExecutionProvider"


@functools.cache
def devices():
    onnxruntime.register_execution_provider_library("rabbet", rb.onnxruntime_plugin())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]


def session_of(model, fallback=False, log_level=2, parallel=False, **settings):
    """`model` is a ModelProto or a path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = log_level
    if parallel:
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "0" if fallback else "1")
    usual = {"device": os.environ.get("RABBET_TEST_DEVICE", "cpu"), "tune": "off"}
    options.add_provider_for_devices(devices(), usual | settings)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)
