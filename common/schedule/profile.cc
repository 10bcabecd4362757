#include "common/schedule/profile.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace ema {
namespace {

using Vector = std::vector<double>;

// Solving takes the cube of this.
constexpr size_t kMostSources = 512;
// Added to a diagonal of ones, so that profiles which are all but the same can be told apart.
constexpr double kRidge = 1e-13;
// What thinning keeps an archive good for.
constexpr std::array kUsualWidths = {0.03, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25};

double InnerProduct(Profile a, Profile b) {
  if (a.time > b.time) std::swap(a, b);
  return (a.gamma + 1) * (b.gamma + 1) * std::pow(a.time / b.time, b.gamma) /
         ((a.gamma + b.gamma + 1) * b.time);
}

double Length(const Profile& profile) { return std::sqrt(InnerProduct(profile, profile)); }

// Early profiles are far longer than late ones, so all are taken at length 1.
Vector Cosines(std::span<const Profile> sources, const Profile& other) {
  Vector cosines;
  cosines.reserve(sources.size());
  for (const Profile& source : sources) {
    cosines.push_back(InnerProduct(source, other) / (Length(source) * Length(other)));
  }
  return cosines;
}

double Dot(const Vector& a, const Vector& b, size_t count) {
  return std::inner_product(a.data(), a.data() + count, b.data(), 0.0);
}

// Cholesky's factor of a positive definite matrix.
class Factor {
 public:
  explicit Factor(std::vector<Vector> matrix) : rows_(std::move(matrix)) {
    for (size_t i = 0; i < rows_.size(); ++i) {
      Vector& row = rows_[i];
      for (size_t j = 0; j < i; ++j) row[j] = (row[j] - Dot(row, rows_[j], j)) / rows_[j][j];
      row[i] = std::sqrt(std::max(row[i] + kRidge - Dot(row, row, i), kRidge));
    }
  }

  Vector Solve(Vector x) const {
    for (size_t i = 0; i < x.size(); ++i) x[i] = (x[i] - Dot(rows_[i], x, i)) / rows_[i][i];
    for (size_t i = x.size(); i-- > 0;) {
      x[i] /= rows_[i][i];
      for (size_t j = 0; j < i; ++j) x[j] -= rows_[i][j] * x[i];
    }
    return x;
  }

 private:
  std::vector<Vector> rows_;
};

std::vector<Vector> Gram(std::span<const Profile> sources) {
  std::vector<Vector> gram;
  gram.reserve(sources.size());
  for (const Profile& source : sources) gram.push_back(Cosines(sources, source));
  return gram;
}

// Of the moments at `positions`, the one that leaves the shortest gap. It is never the last.
size_t MostCrowded(std::span<const Moment> moments, const std::vector<size_t>& positions) {
  const auto time = [&](size_t i) { return moments[positions[i]].front().time; };
  const auto gap = [&](size_t i) { return time(i + 1) - (i == 0 ? 0 : time(i - 1)); };
  size_t best = 0;
  for (size_t i = 1; i + 1 < positions.size(); ++i) best = gap(i) < gap(best) ? i : best;
  return best;
}

size_t MostMoments(std::span<const Moment> moments) {
  return std::max<size_t>(kMostSources / std::ranges::max(moments, {}, &Moment::size).size(), 2);
}

std::vector<size_t> AllPositions(size_t count) {
  std::vector<size_t> positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

}  // namespace

double PowerFunctionWidth(double gamma) {
  return std::sqrt(gamma + 1) / ((gamma + 2) * std::sqrt(gamma + 3));
}

double PowerFunctionGamma(double sigma_rel) {
  // The width falls steadily from its peak, so bisection finds the largest root.
  double low = (std::sqrt(5.0) - 3) / 2;
  double high = 1 / sigma_rel;
  for (int i = 0; i < 100; ++i) {
    const double gamma = (low + high) / 2;
    (PowerFunctionWidth(gamma) > sigma_rel ? low : high) = gamma;
  }
  return low;
}

std::vector<Mix> SolveMixes(std::span<const Profile> sources, std::span<const Profile> targets) {
  const std::vector<Vector> gram = Gram(sources);
  const Factor factor(gram);
  const size_t count = sources.size();
  std::vector<Mix> mixes;
  for (const Profile& target : targets) {
    Mix& mix = mixes.emplace_back(Vector(count));
    if (const auto same = std::ranges::find(sources, target); same != sources.end()) {
      mix.weights[same - sources.begin()] = 1;
      continue;
    }
    const Vector cosines = Cosines(sources, target);
    const Vector x = factor.Solve(cosines);
    for (size_t i = 0; i < count; ++i) mix.weights[i] = x[i] * Length(target) / Length(sources[i]);
    const double sum = std::reduce(mix.weights.begin(), mix.weights.end());
    double squared = 1;
    for (size_t i = 0; i < count; ++i) {
      mix.weights[i] /= sum;
      squared += x[i] / sum * (Dot(gram[i], x, count) / sum - 2 * cosines[i]);
    }
    mix.error = std::sqrt(std::max(squared, 0.0));
  }
  return mixes;
}

std::vector<size_t> SolvableMoments(std::span<const Moment> moments) {
  std::vector<size_t> positions = AllPositions(moments.size());
  for (const size_t most = MostMoments(moments); positions.size() > most;) {
    positions.erase(positions.begin() + static_cast<ptrdiff_t>(MostCrowded(moments, positions)));
  }
  return positions;
}

size_t LeastUsefulMoment(std::span<const Moment> moments) {
  if (moments.size() > MostMoments(moments)) {
    return MostCrowded(moments, AllPositions(moments.size()));
  }
  std::vector<Profile> sources;
  for (const Moment& moment : moments) sources.insert(sources.end(), moment.begin(), moment.end());
  const Factor factor(Gram(sources));
  std::vector<Vector> solutions;
  solutions.reserve(kUsualWidths.size());
  for (const double width : kUsualWidths) {
    const Profile target{sources.back().time, PowerFunctionGamma(width)};
    solutions.push_back(factor.Solve(Cosines(sources, target)));
  }
  // Without the sources S, the squared error grows by x_S' (inverse_SS)^-1 x_S.
  Vector losses;
  for (size_t i = 0, first = 0; i + 1 < moments.size(); first += moments[i++].size()) {
    const size_t count = moments[i].size();
    const auto own = [&](const Vector& all) { return Vector(&all[first], &all[first + count]); };
    std::vector<Vector> inverse;
    for (size_t j = first; j < first + count; ++j) {
      Vector unit(sources.size());
      unit[j] = 1;
      inverse.push_back(own(factor.Solve(unit)));
    }
    const Factor block(inverse);
    double& loss = losses.emplace_back();
    for (const Vector& x : solutions) loss += Dot(own(x), block.Solve(own(x)), count);
  }
  return std::ranges::min_element(losses) - losses.begin();
}

}  // namespace ema
