"""A plugin whose module, package and provider are each spelt in another way, as NVIDIA's are."""


def get_ep_name():
    return "NvTensorRTRTXExecutionProvider"


def get_library_path():
    return __file__
