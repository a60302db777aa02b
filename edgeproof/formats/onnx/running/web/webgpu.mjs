// Give onnxruntime a device with WebGPU's default limits, where it asks for the adapter's best.
// The result fills in as the device is used.
export function leastDevice() {
  const seen = { shaders: [], largest_buffer: 0 };
  const { requestDevice } = GPUAdapter.prototype;
  GPUAdapter.prototype.requestDevice = async function (wanted) {
    const device = await requestDevice.call(this, { ...wanted, requiredLimits: {} });
    // onnxruntime only logs these, and returns what was in the buffer.
    device.addEventListener("uncapturederror", ({ error }) => (seen.error ??= error.message.split("\n")[0]));
    return device;
  };
  const { createBuffer, createShaderModule } = GPUDevice.prototype;
  GPUDevice.prototype.createBuffer = function (wanted) {
    seen.largest_buffer = Math.max(seen.largest_buffer, wanted.size);
    return createBuffer.call(this, wanted);
  };
  GPUDevice.prototype.createShaderModule = function (wanted) {
    seen.shaders.push(wanted.code);
    return createShaderModule.call(this, wanted);
  };
  return seen;
}
