// The C ABI's version, its errors and its packs.
#include <cstdio>

#include "api/boundary.h"
#include "matmul/variables.h"

using namespace precast;

// Not a std::string: reporting that memory has run out must not need any.
static thread_local char last_error[2048];

precast_status precast::failed(precast_status status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

int precast_abi_version() { return PRECAST_ABI_VERSION; }

const char* precast_last_error() { return last_error; }

precast_status precast_pack_open(const char* path, precast_pack** pack) {
  return guarded([&] {
    precast_pack*& result = required(pack, "pack");
    const std::shared_ptr<const Pack> opened = path ? Pack::from_file(path) : Pack::built_in();
    if (path) check_variables(*opened);
    result = new precast_pack{opened, {opened, &opened->operators}};
  });
}

void precast_pack_close(precast_pack* pack) { delete pack; }

precast_private_contents precast_private_read(const precast_pack* handle) {
  const Pack& pack = *handle->pack;
  return {pack.format_version, pack.checksum, pack.description.c_str(), pack.operator_table.data(),
          pack.operator_table.size()};
}

precast_status precast_private_verify(const precast_pack* handle) {
  return guarded([&] {
    for (const Kernel& kernel : handle->pack->kernels) handle->pack->verify(kernel);
  });
}

precast_status precast_private_add_operators(precast_pack* handle, const char* table,
                                             size_t bytes) {
  return guarded([&] {
    handle->pack->examine([&] {
      Reader in({table, bytes});
      handle->operators =
          std::make_shared<std::vector<Operator>>(read_operators(in, handle->pack->kernels));
      for (const Operator& row : *handle->operators) row.variants();  // while `table` lives
    });
  });
}
