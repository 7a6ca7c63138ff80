/* The lock, the count of live objects, and the commands with which a test makes things go wrong. */
#include "model.h"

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

/* A number that nothing else has, so that one taken for another shows. */
uint32_t new_handle(void)
{
	static uint32_t next = 0x10040;

	return next++;
}

static uint64_t *count_of(const char *name)
{
	static struct { char name[32]; uint64_t count; } tallies[64];
	unsigned i = 0;

	while (*tallies[i].name && strcmp(tallies[i].name, name))
		if (++i == sizeof(tallies) / sizeof(*tallies))
			abort();
	snprintf(tallies[i].name, sizeof(tallies[i].name), "%s", name);
	return &tallies[i].count;
}

void tally(const char *name)
{
	++*count_of(name);
}

/* How often `tally` was called with this name. */
EXPORT uint64_t softnic_calls(const char *name)
{
	LOCKED;
	return *count_of(name);
}

/* The reason for which a set-up call must fail before it starts, or 0. */
int refusal(const char *call, struct ibv_context *context)
{
	tally(call);
	if (calls_until_failure && --calls_until_failure == 0) {
		failed_call = call;
		return EAGAIN;
	}
	return context && context_of(context)->device->removed ? EIO : 0;
}

void *fail(int error)
{
	errno = error;
	return NULL;
}

void *make(size_t size)
{
	model.objects++;
	return calloc(1, size);
}

void unmake(void *object)
{
	model.objects--;
	free(object);
}

unsigned power_of_two(unsigned at_least)
{
	return at_least < 2 ? 1 : 2u << (31 - __builtin_clz(at_least - 1));
}

/* The `nth` of a device's send or receive rings, counted from the oldest, and what it belongs to. */
static struct ring *find_ring(struct device *device, bool sends, int nth, struct qp **its_qp, struct wq **its_wq)
{
	EACH(struct context, context, device->contexts) {
		int count = 0;

		EACH(struct wq, wq, context->wqs)
			count += !sends;
		EACH(struct qp, qp, context->qps)
			count += sends ? qp->cap.max_send_wr > 0 : qp->cap.max_recv_wr > 0;
		/* The lists have the newest first. */
		EACH(struct wq, wq, context->wqs)
			if (!sends && --count == nth)
				return &(*its_wq = wq)->ring;
		EACH(struct qp, qp, context->qps)
			if ((sends ? qp->cap.max_send_wr : qp->cap.max_recv_wr) && --count == nth)
				return *its_qp = qp, sends ? &qp->sq : &qp->rq;
	}
	return NULL;
}

static bool break_queue(struct device *device, const char *kind, int nth, int status)
{
	struct qp *qp = NULL;
	struct wq *wq = NULL;
	struct ring *ring = find_ring(device, *kind == 't', nth, &qp, &wq);

	if (!ring)
		return false;
	struct context *context = context_of(ring->pd->ibv.context);

	if (strstr(kind, "-error")) {
		ring->forced = status;
	} else if (!strcmp(kind, "cq-overrun")) {
		ring->cq->overrun = true;
		raise_event(context, IBV_EVENT_CQ_ERR, ring->cq);
	} else if (wq) {
		wq_to_error(wq);
		raise_event(context, IBV_EVENT_WQ_FATAL, wq);
	} else {
		qp_to_error(qp);
		/* The events of a DevX object go elsewhere. */
		if (!qp->devx)
			raise_event(context, IBV_EVENT_QP_FATAL, qp);
	}
	return true;
}

/* Carries out one command; docs/testing.md lists them. Returns whether it could. */
EXPORT bool softnic_command(const char *command)
{
	static const struct { const char *name; bool *flag; } conditions[] = {
		{ "no-device", &model.no_device },     { "no-net-raw", &model.no_net_raw },
		{ "low-memlock", &model.low_memlock }, { "infiniband", &model.infiniband },
		{ "no-steering", &model.no_steering }, { "no-raw-qp", &model.no_raw_qp },
		{ "other-vendor", &model.other_vendor }, { "connectx-5", &model.connectx5 },
		{ "no-devx", &model.no_devx },         { "no-blueflame", &model.no_blueflame },
		{ "near-wrap", &model.near_wrap },     { "wide-cqes", &model.wide_cqes },
		{ "no-cq-events", &model.no_cq_events },
	};
	char verb[32] = "";
	int first = 0, second = 0, third = 0;
	LOCKED;

	sscanf(command, "%31s %i %i %i", verb, &first, &second, &third);
	for (size_t i = 0; i < sizeof(conditions) / sizeof(*conditions); i++)
		if (!strcmp(verb, conditions[i].name))
			return *conditions[i].flag = true;
	if (!strcmp(verb, "fail")) {
		calls_until_failure = first;
		failed_call = "";
		return true;
	}
	if (!strcmp(verb, "refuse"))
		return (model.next_status = first);
	if (first < 0 || first >= device_count)
		return false;
	if (!strcmp(verb, "remove") || !strcmp(verb, "insert")) {
		devices[first].removed = *verb == 'r';
		if (devices[first].removed)
			raise_port_event(&devices[first], IBV_EVENT_DEVICE_FATAL);
		return true;
	}
	if (!strcmp(verb, "link-down") || !strcmp(verb, "link-up")) {
		devices[first].cut = !strcmp(verb, "link-down");
		catch_up();
		return true;
	}
	if (!strcmp(verb, "missed")) {
		count_drops(&devices[first], second);
		return true;
	}
	if (!strcmp(verb, "rx-fatal") || !strcmp(verb, "tx-fatal") || !strcmp(verb, "cq-overrun") || !strcmp(verb, "rx-error") || !strcmp(verb, "tx-error"))
		return break_queue(&devices[first], verb, second, third);
	return false;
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

void configure(void)
{
	char *commands = strdupa(getenv("SOFTNIC_COMMANDS") ?: "");

	model.mlx5 = !strcmp(getenv("SOFTNIC_MODEL") ?: "", "mlx5");
	model.efa = !strcmp(getenv("SOFTNIC_MODEL") ?: "", "efa");
	for (char *command; (command = strtok_r(commands, ";", &commands));)
		if (!softnic_command(command)) {
			fprintf(stderr, "softnic: cannot do `%s`\n", command);
			_exit(2);
		}
}

__attribute__((destructor)) static void report_leaks(void)
{
	if (model.objects)
		fprintf(stderr, "softnic: %d objects leaked\n", model.objects);
}
