// The experts' functions, which docs/experts.md defines. NaN stays NaN.
namespace precast_experts {

// These are the codes of spec/experts.py.
enum Code { kSilu = 1, kGelu, kGeluTanh, kRelu2, kRelu, kSwigluStep, kSitu };

__device__ __forceinline__ float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

__device__ __forceinline__ float sigmoid(float value, float slope) {
  float share = 1.0f + precast_functions::power_of_two(value * (slope * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(share));
  return share;
}

// limit * tanh(value / limit), which is the value itself under an infinite limit.
__device__ __forceinline__ float softly_within(float value, float limit) {
  float ratio;
  asm("div.full.f32 %0, %1, %2;" : "=f"(ratio) : "f"(value), "f"(limit));
  const float square = ratio * ratio;
  // Near 0 the other form would cancel.
  if (square < 0.01f) return value * ((square * 0.13333333f - 0.33333333f) * square + 1.0f);
  return limit * (2.0f * sigmoid(ratio, 2.0f) - 1.0f);
}

__device__ __forceinline__ float of_gate(int code, float gate, float limit, float slope) {
  if (code == kSitu) return softly_within(gate, slope) * sigmoid(gate, 1.0f);
  if (code == kSwigluStep) return at_most(gate * sigmoid(gate, slope), limit);
  gate = at_most(gate, limit);
  if (code == kSilu) return gate * sigmoid(gate, slope);
  if (code == kGelu) return precast_functions::gelu(gate);
  if (code == kGeluTanh) return precast_functions::logistic(gate, precast_functions::kGeluTanh);
  gate = precast_functions::relu(gate);
  return code == kRelu2 ? gate * gate : gate;
}

__device__ __forceinline__ float of_up(int code, float up, float limit) {
  return code == kSitu ? softly_within(up, limit) : -at_most(-at_most(up, limit), limit);
}

}  // namespace precast_experts

// The result replaces `gate`.
__device__ __forceinline__ void activate(int code, int is_gated, float limit, float slope,
                                         float offset, float& gate, float up) {
  gate = precast_experts::of_gate(code, gate, limit, slope);
  if (is_gated) gate *= precast_experts::of_up(code, up, limit) + offset;
}
