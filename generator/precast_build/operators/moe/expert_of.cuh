// With `has_wide_ids` an id is an int64, and else an int32.
__device__ __forceinline__ long long id_of(long long ids, int has_wide_ids, int pair) {
  return has_wide_ids ? reinterpret_cast<const long long*>(ids)[pair]
                      : reinterpret_cast<const int*>(ids)[pair];
}

// All ones if this GPU has no expert for the id. `map` is 0 or has `routed` entries.
__device__ __forceinline__ uint32_t local_expert(long long id, long long map, int routed,
                                                 int experts) {
  if (id < 0 || id >= (map ? routed : experts)) return ~0u;
  const int expert = map ? reinterpret_cast<const int*>(map)[id] : static_cast<int>(id);
  return expert >= 0 && expert < experts ? expert : ~0u;
}

// The local expert of one token's slot.
__device__ __forceinline__ uint32_t expert_of(long long ids, int has_wide_ids, long long map,
                                              int routed, int experts, int pair) {
  return local_expert(id_of(ids, has_wide_ids, pair), map, routed, experts);
}
