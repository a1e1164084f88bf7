// Prints the value of each postfix expression on standard input, or why it has none.
#include <iostream>
#include <string>

#include "error.h"
#include "expression.h"

int main() {
  precast::Variables variables;
  variables.M = 7;
  variables.N = -4099;
  variables.x = int64_t{1} << 40;
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << precast::Expression(line)(variables) << "\n";
    } catch (const precast::Error&) {
      std::cout << "refused\n";
    } catch (const std::invalid_argument&) {
      std::cout << "malformed\n";
    }
  }
}
