// Prints the value of each postfix expression on standard input, or why it has none.
#include <iostream>
#include <string>

#include "core/error.h"
#include "core/expression.h"

int main() {
  precast::Scope scope;
  precast::Values values;
  values[scope.add("M")] = 7;
  values[scope.add("N")] = -4099;
  values[scope.add("x")] = int64_t{1} << 40;
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << precast::Expression::within(scope, line)(values) << "\n";
    } catch (const precast::Error&) {
      std::cout << "refused\n";
    } catch (const std::invalid_argument&) {
      std::cout << "malformed\n";
    }
  }
}
