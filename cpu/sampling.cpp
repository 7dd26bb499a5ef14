// Exact farthest point sampling, a cloud to a thread.
#include "args/sampling.h"

#include "spatial/curve.h"
#include "spatial/rounds.h"
#include "spatial/wide_sampler.h"

PK_ISA_BEGIN
namespace {

constexpr int64_t kPointsPerCell = 128;   // of the curve: a finer order costs more than it saves
constexpr size_t kCachedBytes = 6 << 20;  // a larger cloud is quicker to sample in rounds

struct CloudSampling {
  int64_t first_row;
  int64_t rows;
  int64_t start;
  int64_t first_pick;
  int64_t picks;
};

template <class T>
int64_t count_picks(const SamplingArgs<T>& args, int64_t cloud, int64_t rows, int64_t first_pick) {
  const int64_t* pick_offsets = args.pick_offsets.cpu_data();
  if (!pick_offsets) {
    return args.ratio ? picks_at_ratio(*args.ratio, rows) : args.npoint;
  }
  const int64_t end = pick_offsets[cloud + 1];
  require(pick_offsets[cloud] == first_pick && first_pick <= end && end <= kMaxRows, args.op,
          "pick_offsets must ascend from 0 to at most ", kMaxRows);
  return end - first_pick;
}

template <class T>
std::vector<CloudSampling> plan(const SamplingArgs<T>& args) {
  std::vector<CloudSampling> jobs;
  const int64_t* offsets = args.offsets.cpu_data();
  int64_t first_pick = 0;
  for (int64_t cloud = 0; cloud < args.clouds; ++cloud) {
    require(!offsets || (0 <= offsets[cloud] && offsets[cloud] <= offsets[cloud + 1] &&
                         offsets[cloud + 1] <= args.rows),
            args.op, "offsets must ascend within xyz");
    const int64_t rows = offsets ? offsets[cloud + 1] - offsets[cloud] : args.rows;
    const int64_t start = args.start.cpu_data()[cloud];
    const int64_t picks = count_picks(args, cloud, rows, first_pick);
    args.require_enough(cloud, rows, picks);
    require(rows == 0 || (0 <= start && start < rows), args.op, "start must be one of the ", rows,
            " points of cloud ", cloud, ", got ", start);
    jobs.push_back({.first_row = offsets ? offsets[cloud] : cloud * rows,
                    .rows = rows,
                    .start = start,
                    .first_pick = first_pick,
                    .picks = picks});
    first_pick += picks;
  }
  return jobs;
}

// Writes up to `count` ids and returns how many. A non-finite `start` gives way to the first finite point.
template <class T>
int64_t sample_3d(const T* xyz, int64_t rows, int64_t start, int64_t count, int64_t* ids) {
  Curve<T> curve(xyz, rows);
  count = min(count, curve.size());
  if (count == 0) {
    return 0;
  }
  if (!is_finite(xyz + 3 * start)) {
    start = curve.points()[0].id;
  }
  curve.sort(kPointsPerCell);
  const Point<T>* points = curve.points();
  int64_t first = 0;
  while (points[first].id != start) {
    ++first;
  }
  if (curve.size() * sizeof(Point<T>) > kCachedBytes) {
    RoundSampler<T>(points, curve.size()).sample(first, count, ids);
  } else {
    Sampler<T>(points, curve.size()).sample(first, count, ids);
  }
  for (int64_t pick = 0; pick < count; ++pick) {
    ids[pick] = points[ids[pick]].id;
  }
  return count;
}

Tensor furthest_point_sample(Tensor xyz, OptionalTensor offsets, Tensor start, int64_t npoint,
                             std::optional<double> ratio, OptionalTensor pick_offsets) {
  return dispatch_positions("furthest_point_sample", xyz, [&]<class T>() {
    const SamplingArgs<T> args(xyz, offsets, start, npoint, ratio, pick_offsets);
    const std::vector<CloudSampling> jobs = plan(args);
    const int64_t total = jobs.empty() ? 0 : jobs.back().first_pick + jobs.back().picks;
    const auto out = args.template output<int64_t>(offsets ? Shape{total} : Shape{args.clouds, npoint});
    parallel_tasks(jobs.size(), [&](int64_t cloud) {
      const CloudSampling& job = jobs[cloud];
      int64_t* ids = out.cpu_data() + job.first_pick;
      int64_t found = 0;
      if (job.rows > 0 && job.picks > 0) {
        const T* points = args.xyz.cpu_data() + args.dims * job.first_row;
        found = args.dims == 3
                    ? sample_3d(points, job.rows, job.start, job.picks, ids)
                    : WideSampler<T>(points, job.rows, args.dims).sample(job.start, job.picks, ids);
      }
      for (int64_t pick = 0; offsets && pick < found; ++pick) {
        ids[pick] += job.first_row;
      }
      std::fill(ids + found, ids + job.picks, -1);
    });
    return out.tensor();
  });
}

}  // namespace
PK_ISA_END

PK_REGISTER_CPU_OPS { PK_CPU_OP(furthest_point_sample); }
