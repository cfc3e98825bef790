// TensorRT-RTX's parser opens "libtensorrt_rtx.so" when it meets a plugin, and aborts if it cannot;
// NVIDIA's wheel has only "libtensorrt_rtx.so.1". This empty library bears the first name and is an
// auxiliary filter for the second, so that once it is loaded the parser finds all that it looks
// for. Unlike a dependency, that does not make the wheel require TensorRT-RTX.
