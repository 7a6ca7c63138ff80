/* The lock, the count of live objects, and the commands with which a test makes things go wrong. */
#include "model.h"

#include <netinet/ether.h>
#include <stdarg.h>

struct model model;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static int calls_until_failure;
static const char *failed_call = "";

int lock(void)
{
	return pthread_mutex_lock(&mutex);
}

void unlock(const int *held __attribute__((unused)))
{
	int error = errno;

	pthread_mutex_unlock(&mutex);
	errno = error;
}

/* For a mistake that a device would not report, or not by name. The tests fail on any such line. */
void complain(const char *format, ...)
{
	char text[256];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	fprintf(stderr, "softnic: %s\n", text);
}

static struct { char name[48]; uint64_t count; } tallies[64];

static uint64_t *count_of(const char *name)
{
	unsigned i = 0;

	while (*tallies[i].name && strcmp(tallies[i].name, name))
		if (++i == sizeof(tallies) / sizeof(*tallies))
			abort();
	if (!*tallies[i].name)
		snprintf(tallies[i].name, sizeof(tallies[i].name), "%s", name);
	return &tallies[i].count;
}

void tally(const char *name)
{
	++*count_of(name);
}

void tally_many(const char *name, unsigned count)
{
	*count_of(name) += count;
}

/* How often `tally` was called with this name. */
EXPORT uint64_t softnic_calls(const char *name)
{
	LOCKED;
	return *count_of(name);
}

/* The reason for which a command must fail before it starts, or 0. `fail` spares those of a device that is being opened,
 * since the providers carry on without their answers. */
int refusal(const char *call, const struct context *context)
{
	if (context->events) {
		tally(call);
		if (calls_until_failure && --calls_until_failure == 0) {
			failed_call = call;
			return EAGAIN;
		}
	}
	return context->is_disassociated ? EIO : 0;
}

/* libmlx4 gives even a queue pair that only sends one receive request (`create_qp_ex` in providers/mlx4/verbs.c). */
static bool has_ring(const struct qp *qp, bool sends)
{
	return sends ? qp->cap.max_send_wr : qp->cap.max_recv_wr > (model.mlx4 && qp->cap.max_send_wr);
}

/* The `nth` of a device's send or receive rings, counted from the oldest, and what it belongs to. */
static struct ring *find_ring(struct device *device, bool sends, int nth, struct qp **its_qp, struct wq **its_wq)
{
	EACH_CONTEXT(context, device) {
		int count = 0;

		EACH(wq, wq, context)
			count += !sends;
		EACH(qp, qp, context)
			count += has_ring(qp, sends);
		/* The lists have the newest first. */
		EACH(wq, wq, context)
			if (!sends && --count == nth)
				return &(*its_wq = wq)->ring;
		EACH(qp, qp, context)
			if (has_ring(qp, sends) && --count == nth)
				return *its_qp = qp, sends ? &qp->sq : &qp->rq;
	}
	return NULL;
}

static bool break_queue(struct device *device, const char *kind, int nth, int value, int spared)
{
	struct qp *qp = NULL;
	struct wq *wq = NULL;
	struct ring *ring = find_ring(device, *kind == 't', nth, &qp, &wq);

	if (!ring)
		return false;
	if (strstr(kind, "-error")) {
		ring->forced = value;
		ring->spared = spared;
	} else if (!strcmp(kind, "rx-bad-title")) {
		ring->cq->corrupts_title = true;
		ring->cq->flushes = 1;
	} else if (strstr(kind, "-corrupt")) {
		ring->corruption = value;
	} else if (!strcmp(kind, "cq-overrun")) {
		ring->cq->overrun = true;
		raise_event(&ring->cq->object, IBV_EVENT_CQ_ERR);
	} else if (wq) {
		wq_to_error(wq);
		raise_event(&wq->object, IBV_EVENT_WQ_FATAL);
	} else {
		qp_to_error(qp);
		/* The events of a DevX object go elsewhere. */
		if (!qp->devx)
			raise_event(&qp->object, IBV_EVENT_QP_FATAL);
	}
	publish_completions();
	return true;
}

static bool command_device(struct device *device, const char *verb, const char *rest)
{
	static const char *const queue_faults[] = { "rx-fatal", "tx-fatal", "cq-overrun", "rx-error", "tx-error", "rx-corrupt", "tx-corrupt", "rx-bad-title" };
	int first = 0, second = 0, third = 0;

	sscanf(rest, "%i %i %i", &first, &second, &third);
	for (size_t i = 0; i < LENGTH(queue_faults); i++)
		if (!strcmp(verb, queue_faults[i]))
			return break_queue(device, verb, first, second, third);
	if (!strcmp(verb, "remove")) {
		remove_device(device);
	} else if (!strcmp(verb, "insert")) {
		device->removed = false;
	} else if (!strcmp(verb, "link-down") || !strcmp(verb, "link-up")) {
		device->cut = !strcmp(verb, "link-down");
		catch_up();
	} else if (!strcmp(verb, "missed")) {
		count_drops(device, first);
	} else if (!strcmp(verb, "neighbour") && first >= 60 && second >= 0 && first + second <= 0xffff) {
		catch_up();
		for (int nth = 0; nth < (second ?: 1); nth++)
			inject(device, first + nth);
		publish_completions();
	} else if (!strcmp(verb, "generate") && model.mlx5 && second > 0) {
		pin_device_thread(first);
		device->batch = second;
	} else if (!strcmp(verb, "address") && ether_aton_r(rest + strspn(rest, " "), (struct ether_addr *)device->mac)) {
		model.is_sysfs_current = false;
	} else if (!strcmp(verb, "bond") && sscanf(rest, "%15s", device->bond) == 1) {
		model.is_sysfs_current = false;
	} else {
		return false;
	}
	return true;
}

/* Carries out one command; docs/testing.md lists them. Returns whether it could. */
EXPORT bool softnic_command(const char *command)
{
	static const struct { const char *name; bool *flag; } conditions[] = {
		{ "no-device", &model.no_device },       { "no-net-raw", &model.no_net_raw },
		{ "low-memlock", &model.low_memlock },   { "infiniband", &model.infiniband },
		{ "no-steering", &model.no_steering },   { "no-raw-qp", &model.no_raw_qp },
		{ "other-vendor", &model.other_vendor }, { "connectx-5", &model.connectx5 },
		{ "connectx-6dx", &model.connectx6dx },  { "switchdev", &model.switchdev },
		{ "vf", &model.vf },                     { "trusted-vf", &model.trusted_vf },
		{ "no-devx", &model.no_devx },           { "no-blueflame", &model.no_blueflame },
		{ "near-wrap", &model.near_wrap },       { "no-cq-events", &model.no_cq_events },
		{ "report", &model.reports },            { "narrow-cqes", &model.narrow_cqes },
	};
	char verb[32] = "";
	int number = 0, read = strlen(command);
	LOCKED;

	configure();
	sscanf(command, "%31s %i%n", verb, &number, &read);
	for (size_t i = 0; i < LENGTH(conditions); i++)
		if (!strcmp(verb, conditions[i].name)) {
			model.is_sysfs_current &= *conditions[i].flag;
			return *conditions[i].flag = true;
		}
	/* The provider chooses the size (`get_cqe_size` in providers/mlx5/verbs.c). */
	if (!strcmp(verb, "wide-cqes"))
		return !setenv("MLX5_CQE_SIZE", "128", 1);
	if (!strcmp(verb, "fail")) {
		calls_until_failure = number;
		failed_call = "";
		return true;
	}
	if (!strcmp(verb, "inline-mode"))
		return (model.inline_mode = number);
	if (!strcmp(verb, "refuse"))
		return (model.next_status = number);
	return number >= 0 && number < device_count && command_device(&devices[number], verb, command + read);
}

/* The name of the call that the last `fail` command hit, or "". */
EXPORT const char *softnic_failed_call(void)
{
	LOCKED;
	return failed_call;
}

EXPORT int softnic_objects(void)
{
	LOCKED;
	return model.objects;
}

/* Reads what `run` has put in the environment, the first time that it is called. */
void configure(void)
{
	if (model.family)
		return;
	const char *name = getenv("SOFTNIC_MODEL") ?: "";
	char *wires = strdupa(getenv("SOFTNIC_WIRES") ?: ""), *commands = strdupa(getenv("SOFTNIC_COMMANDS") ?: "");

	model.mlx5 = !strcmp(name, "mlx5");
	model.efa = !strcmp(name, "efa");
	model.mlx4 = !model.mlx5 && !model.efa;
	model.family = model.mlx5 ? &mlx5_family : model.efa ? &efa_family : &mlx4_family;
	for (char *wire; device_count < MAX_DEVICES && (wire = strtok_r(wires, " ", &wires));)
		add_device(wire);
	if (!device_count)
		add_device("");
	for (char *command; (command = strtok_r(commands, ";", &commands));)
		if (!softnic_command(command)) {
			complain("cannot do `%s`", command);
			_exit(2);
		}
}

__attribute__((destructor)) static void report(void)
{
	for (size_t i = 0; model.reports && i < LENGTH(tallies) && *tallies[i].name; i++)
		fprintf(stderr, "seen: %s %lu\n", tallies[i].name, tallies[i].count);
	if (model.objects)
		complain("%d objects leaked", model.objects);
}
