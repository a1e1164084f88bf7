// Compares the parameters of a user's kernel with the arguments that its catalog passes.
#include <type_traits>

struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace precast_parameters {

template <class Function>
constexpr int count = -1;
template <class... Parameters>
constexpr int count<void(Parameters...)> = sizeof...(Parameters);

template <int Index, class Function>
struct At {
  using type = decltype(nullptr);
};
template <class First, class... Rest>
struct At<0, void(First, Rest...)> {
  using type = First;
};
template <int Index, class First, class... Rest>
struct At<Index, void(First, Rest...)> : At<Index - 1, void(Rest...)> {};
template <int Index, class Function>
using at = typename At<Index, Function>::type;

template <class Type>
constexpr bool is_number =
    std::is_arithmetic_v<Type> || std::is_same_v<Type, __half> ||
    std::is_same_v<Type, __nv_bfloat16> || std::is_same_v<Type, __nv_fp8_e4m3> ||
    std::is_same_v<Type, __nv_fp8_e5m2>;

// Integers of one width stand for each other, since `long` and `long long` are different types.
template <class Type, class Wanted>
constexpr bool holds = [] {
  if constexpr (std::is_integral_v<Type> && std::is_integral_v<Wanted>) {
    return sizeof(Type) == sizeof(Wanted);
  } else {
    return std::is_same_v<Type, Wanted>;
  }
}();

template <class Type>
constexpr bool is_pointer = std::is_pointer_v<Type>;

template <class Pointer>
using pointee = std::remove_cv_t<std::remove_pointer_t<Pointer>>;

// A pointer to anything but a number, such as void or float4, may stand for any elements.
template <class Type, class Element>
constexpr bool points_to =
    is_pointer<Type> && (!is_number<pointee<Type>> || holds<pointee<Type>, Element>);

template <class Type>
constexpr int alignment =
    alignof(std::conditional_t<std::is_void_v<pointee<Type>>, char, pointee<Type>>);

}  // namespace precast_parameters
