#include "core/kernel.h"

namespace precast {
namespace {

Argument read_argument(Reader& in, Scope& scope) {
  const auto expression = [&] { return Expression::extending(scope, in.view()); };
  Argument argument;
  const auto last_kind = static_cast<int64_t>(Argument::Kind::kFloat64);
  argument.kind = static_cast<Argument::Kind>(in.integer(0, last_kind));
  argument.value = expression();
  if (argument.kind != Argument::Kind::kTensorMap) return argument;
  argument.dtype = in.integer(0, 15);
  argument.swizzle = in.integer(0, 3);
  argument.l2_promotion = in.integer(0, 3);
  argument.dims = in.table(expression, kMaxTensorRank);
  argument.byte_strides = in.table(expression);
  argument.box = in.table(expression);
  const size_t rank = argument.dims.size();
  if (argument.byte_strides.size() + 1 != rank || argument.box.size() != rank) {
    throw std::invalid_argument("a tensor map's ranks differ");
  }
  return argument;
}

}  // namespace

Architecture read_architecture(Reader& in) {
  return {in.text(), in.integer(), in.flag()};  // A braced list is evaluated from left to right.
}

Kernel read_kernel(Reader& in, std::string_view images, uint32_t format_version) {
  Kernel kernel;
  const auto expression = [&] { return Expression::extending(kernel.scope, in.view()); };
  kernel.name = in.text();
  kernel.symbol = in.text();
  Reader image(images);
  image.take(in.integer());
  kernel.image = image.take(in.integer(1));
  kernel.checksum = static_cast<uint32_t>(in.integer(0, UINT32_MAX));
  if (format_version == 1) {
    kernel.block[0] = in.integer(1, 1024);
    kernel.shared_bytes = in.integer(0, INT32_MAX);
  } else {
    for (Expression& size : kernel.block) size = expression();
    kernel.shared_bytes = expression();
  }
  for (Expression& size : kernel.grid) size = expression();
  for (Expression& size : kernel.cluster) size = expression();
  kernel.arguments = in.table([&] { return read_argument(in, kernel.scope); }, kMaxArguments);
  size_t maps = 0;
  for (const Argument& argument : kernel.arguments) {
    if (argument.kind == Argument::Kind::kTensorMap) ++maps;
  }
  if (maps > kMaxTensorMaps) throw std::invalid_argument("a kernel has too many tensor maps");
  return kernel;
}

}  // namespace precast
