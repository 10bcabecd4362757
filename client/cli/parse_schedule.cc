#include "client/cli/parse_schedule.h"

#include <algorithm>
#include <deque>
#include <map>
#include <type_traits>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/typed.h"
#include "common/schedule/curves.h"

namespace ema {
namespace {

// The first stands for None.
using Value = std::variant<std::monostate, bool, int64_t, double>;

double AsDouble(const Value& number) {
  const auto* whole = std::get_if<int64_t>(&number);
  return whole != nullptr ? static_cast<double>(*whole) : std::get<double>(number);
}

// A call's arguments, handed out in the order of its parameters. The first fault is kept.
struct Arguments {
  // Leaves `value` as it is if it is not given.
  template <class T>
  void Take(const Parameter& parameter, T& value) {
    const std::optional<T> given = Optional<T>(parameter.name);
    if (!given && !parameter.has_default) fault.Update(InvalidError(parameter.name, " is missing"));
    value = given.value_or(value);
  }

  void Take(const Parameter& parameter, std::optional<double>& value) {
    value = Optional<double>(parameter.name);
  }

  template <class T>
  std::optional<T> Optional(const std::string& name) {
    const auto entry = named.extract(name);
    Value value = entry ? entry.mapped() : Value();
    if (!positional.empty()) {
      if (entry) fault.Update(InvalidError(name, " is given twice"));
      value = positional.front();
      positional.pop_front();
    }
    if (std::holds_alternative<std::monostate>(value)) return std::nullopt;
    if (std::is_same_v<T, double> && std::holds_alternative<int64_t>(value))
      value = AsDouble(value);
    if (const T* typed = std::get_if<T>(&value)) return *typed;
    const char* number = std::is_same_v<T, double> ? "a number" : "an integer";
    fault.Update(InvalidError(name, " takes ", std::is_same_v<T, bool> ? "True or False" : number));
    return std::nullopt;
  }

  std::deque<Value> positional;
  std::map<std::string, Value> named;
  absl::Status fault;
};

class Parser {
 public:
  explicit Parser(absl::string_view text) : rest_(text) {}

  // Returns the name that is called.
  absl::StatusOr<std::string> Call(Arguments& arguments) {
    std::string name = Word();
    if ((Keyword(name) == "es" || Keyword(name) == "ema_sidecar") && Skip(".")) name = Word();
    if (name.empty() || !Skip("(")) return Expected("a call such as Constant(0.9999)");
    while (!Skip(")")) {
      EMA_RETURN_IF_ERROR(Argument(arguments));
      if (!Skip(",") && !Parser(rest_).Skip(")")) return Expected("\",\" or \")\"");
    }
    if (!absl::StripAsciiWhitespace(rest_).empty()) return Expected("nothing more");
    return name;
  }

 private:
  absl::Status Argument(Arguments& arguments) {
    Parser ahead(rest_);
    const std::string name = Keyword(ahead.Word());
    if (name.empty() || !ahead.Skip("=")) {
      if (!arguments.named.empty()) return Expected("an argument with a name");
      EMA_ASSIGN_OR_RETURN(arguments.positional.emplace_back(), Sum());
      return absl::OkStatus();
    }
    rest_ = ahead.rest_;
    if (arguments.named.contains(name)) return InvalidError(name, " is given twice");
    EMA_ASSIGN_OR_RETURN(arguments.named[name], Sum());
    return absl::OkStatus();
  }

  absl::StatusOr<Value> Sum() {
    if (Skip("None")) return Value();
    if (Skip("True")) return Value(true);
    if (Skip("False")) return Value(false);
    EMA_ASSIGN_OR_RETURN(Value sum, Product());
    while (true) {
      const bool adds = Skip("+");
      if (!adds && !Skip("-")) return sum;
      EMA_ASSIGN_OR_RETURN(const Value term, Product());
      sum = AsDouble(sum) + (adds ? AsDouble(term) : -AsDouble(term));
    }
  }

  absl::StatusOr<Value> Product() {
    EMA_ASSIGN_OR_RETURN(Value product, Number());
    while (true) {
      const bool multiplies = Skip("*");
      if (!multiplies && !Skip("/")) return product;
      EMA_ASSIGN_OR_RETURN(const Value factor, Number());
      if (!multiplies && AsDouble(factor) == 0) return InvalidError("it divides by zero");
      product =
          multiplies ? AsDouble(product) * AsDouble(factor) : AsDouble(product) / AsDouble(factor);
    }
  }

  absl::StatusOr<Value> Number() {
    std::string digits = Skip("-") ? "-" : "";
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    size_t length = 0;
    for (char before = ' '; length < rest_.size(); ++length) {
      const char next = absl::ascii_tolower(rest_[length]);
      if (next == '_' && absl::ascii_isdigit(before)) continue;
      const bool signs_exponent = before == 'e' && (next == '+' || next == '-');
      if (!absl::ascii_isdigit(next) && next != '.' && next != 'e' && !signs_exponent) break;
      digits += before = next;
    }
    int64_t whole = 0;
    double real = 0;
    if (!absl::SimpleAtod(digits, &real)) return Expected("a number");
    rest_.remove_prefix(length);
    return absl::SimpleAtoi(digits, &whole) ? Value(whole) : Value(real);
  }

  std::string Word() {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    std::string word(rest_.begin(), std::find_if(rest_.begin(), rest_.end(), [](char letter) {
                       return !absl::ascii_isalpha(letter) && letter != '_';
                     }));
    rest_.remove_prefix(word.size());
    return word;
  }

  bool Skip(absl::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    if (!absl::StartsWithIgnoreCase(rest_, token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  absl::Status Expected(absl::string_view what) const {
    return InvalidError("expected ", what, " at ", rest_.empty() ? "the end" : Quoted(rest_));
  }

  absl::string_view rest_;
};

absl::StatusOr<Curve> CurveOf(const std::string& name, Arguments& given) {
  std::vector<std::string> names;
  for (Curve& curve : AllCurves()) {
    if (!absl::EqualsIgnoreCase(name, names.emplace_back(NameOf(curve)))) continue;
    EachParameter(curve, [&](const Parameter& one, auto& value) { given.Take(one, value); });
    return curve;
  }
  return InvalidError(name, " is none of ", absl::StrJoin(names.begin(), names.end() - 1, ", "),
                      " and ", names.back());
}

absl::StatusOr<Schedule> Parse(absl::string_view text) {
  Arguments given;
  EMA_ASSIGN_OR_RETURN(const std::string name, Parser(text).Call(given));
  EMA_ASSIGN_OR_RETURN(const Curve curve, CurveOf(name, given));
  if (!given.positional.empty()) return InvalidError(name, " takes fewer positional arguments");
  const Schedule schedule{curve, given.Optional<int64_t>("start").value_or(0),
                          given.Optional<int64_t>("every").value_or(1)};
  if (!given.named.empty()) return InvalidError(name, " takes no ", given.named.begin()->first);
  EMA_RETURN_IF_ERROR(given.fault);
  EMA_RETURN_IF_ERROR(ValidateSchedule(schedule));
  return schedule;
}

}  // namespace

absl::StatusOr<Schedule> ParseSchedule(absl::string_view text) {
  absl::StatusOr<Schedule> schedule = Parse(Trimmed(text));
  EMA_RETURN_IF_ERROR(WithContext(schedule.status(), "schedule " + Quoted(text)));
  return schedule;
}

}  // namespace ema
