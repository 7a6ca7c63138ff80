/* The lock, the count of live objects, and the commands with which a test makes things go wrong. */
#include "model.h"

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

/* Fails the `nth` receive queue, send queue or completion queue, counted from the oldest. */
static bool break_queue(struct device *device, const char *kind, int nth)
{
	bool sends = !strcmp(kind, "tx-fatal");

	EACH(struct context, context, device->contexts) {
		int count = 0;

		EACH(struct wq, wq, context->wqs)
			count += !sends;
		EACH(struct qp, qp, context->qps)
			count += sends ? qp->cap.max_send_wr > 0 : qp->cap.max_recv_wr > 0;
		/* The lists have the newest first. */
		EACH(struct wq, wq, context->wqs)
			if (!sends && --count == nth) {
				wq_to_error(wq);
				raise_event(context, IBV_EVENT_WQ_FATAL, wq);
				return true;
			}
		EACH(struct qp, qp, context->qps)
			if ((sends ? qp->cap.max_send_wr : qp->cap.max_recv_wr) && --count == nth) {
				if (!strcmp(kind, "cq-overrun")) {
					qp->rq.cq->overrun = true;
					raise_event(context, IBV_EVENT_CQ_ERR, qp->rq.cq);
					return true;
				}
				qp_to_error(qp);
				raise_event(context, IBV_EVENT_QP_FATAL, qp);
				return true;
			}
	}
	return false;
}

/* Carries out one command; docs/testing.md lists them. Returns whether it could. */
EXPORT bool softnic_command(const char *command)
{
	static const struct { const char *name; bool *flag; } conditions[] = {
		{ "no-device", &model.no_device },     { "no-net-raw", &model.no_net_raw },
		{ "low-memlock", &model.low_memlock }, { "infiniband", &model.infiniband },
		{ "no-steering", &model.no_steering }, { "no-raw-qp", &model.no_raw_qp },
		{ "other-vendor", &model.other_vendor },
	};
	char verb[32] = "";
	int first = 0, second = 0;
	LOCKED;

	sscanf(command, "%31s %d %d", verb, &first, &second);
	for (size_t i = 0; i < sizeof(conditions) / sizeof(*conditions); i++)
		if (!strcmp(verb, conditions[i].name))
			return *conditions[i].flag = true;
	if (!strcmp(verb, "fail")) {
		calls_until_failure = first;
		failed_call = "";
		return true;
	}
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
	if (!strcmp(verb, "rx-fatal") || !strcmp(verb, "tx-fatal") || !strcmp(verb, "cq-overrun"))
		return break_queue(&devices[first], verb, second);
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
